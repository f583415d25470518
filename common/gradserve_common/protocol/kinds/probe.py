"""The kind `probe`."""

from typing import Annotated, Literal

from pydantic import Field

from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import FEW_PATTERNS, FreshNoise, LossRequest, Pattern
from gradserve_common.protocol.files import Tensors
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.kinds.grad import GradReturns
from gradserve_common.protocol.returns import TensorsByName


class ProbeRequest(LossRequest, FreshNoise):
    """The gradient at the outputs of chosen modules, which may be replaced on its way back."""

    kind: Literal["probe"]
    taps: Annotated[list[Pattern], FEW_PATTERNS] = Field(
        default_factory=list, description="Patterns of the names of the modules whose outputs to probe."
    )
    replace: Tensors | None = Field(None, description="Gradients to send back in place of some taps' own, by name.")


class ProbeReturns(GradReturns):
    taps: TensorsByName = Field(description="The gradient at each tap.")
    unreached: list[str] = Field(description="The taps that the loss does not reach.")


KIND = Kind(
    ProbeRequest,
    ProbeReturns,
    example={**WITH_LOSS, "taps": ["0"]},
    in_pieces=False,  # a tap need not have the samples on axis 0
    row_for_each_sample=True,
)
