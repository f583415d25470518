"""The kind `self_influence`."""

from typing import Literal

from pydantic import Field

from gradserve_common.protocol.attribution import WithFactorsRequest
from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import ModelReturns, SpreadReturns, Tensor


class SelfInfluenceRequest(WithFactorsRequest):
    """Scores each sample against itself, by EKFAC. Wrong labels and outliers score high."""

    kind: Literal["self_influence"]


class SelfInfluenceReturns(SpreadReturns, ModelReturns):
    scores: Tensor = Field(description="One for each sample, in order. None is negative.")
    damping: float = Field(description="As given or chosen.")
    approximation: str = Field(description="How the scores depart from the exact ones.")


KIND = Kind(
    SelfInfluenceRequest,
    SelfInfluenceReturns,
    example=WITH_LOSS,
    in_pieces=True,
    row_for_each_sample=True,
    uses_shelf=True,
    curve="scores",
)
