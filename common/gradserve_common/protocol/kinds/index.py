"""The kind `index`."""

from typing import Annotated, Literal

from pydantic import Field

from gradserve_common.protocol.attribution import WithFactorsRequest
from gradserve_common.protocol.counts import AtMost
from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import Count
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import ModelReturns, NestedTensors, SpreadReturns


class IndexRequest(WithFactorsRequest):
    """Stores each sample's whitened, projected gradient. In place of `data`, it answers `attribution` with no pass."""

    kind: Literal["index"]
    dimensions: Annotated[Count, AtMost(2**20)] = Field(
        4096, description="How many numbers a sample keeps. A score's noise falls as their square root."
    )


class IndexReturns(SpreadReturns, ModelReturns):
    index: NestedTensors = Field(description="What `gradserve_curvature.Index.from_state_dict` takes.")
    samples: int = Field(description="How many it holds.")
    damping: float = Field(description="As given or chosen. It holds for every query.")


KIND = Kind(
    IndexRequest,
    IndexReturns,
    example={**WITH_LOSS, "dimensions": 64},
    in_pieces=True,
    row_for_each_sample=True,
    stays_on_service=True,
    uses_shelf=True,
)
