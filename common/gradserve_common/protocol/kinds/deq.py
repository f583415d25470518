"""The kind `deq`."""

from typing import Annotated, Literal

from pydantic import Field

from gradserve_common.protocol.counts import AtMost
from gradserve_common.protocol.examples import WITH_LOSS
from gradserve_common.protocol.fields import Count, FreshNoise, LossRequest, Spreading, Tolerance
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.kinds.grad import GradReturns
from gradserve_common.protocol.returns import NestedTensors

Iterations = Annotated[Count, AtMost(1_000_000)]

CELL = """from torch import nn

class Cell(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, z, x):
        return (super().forward(z) / 2 + x).tanh()
"""


class DeqRequest(Spreading, LossRequest, FreshNoise):
    """The fixed point of the model, a cell `f(z, x)` or a `DEQ`, and the gradient through it.

    An option that is left out is the `DEQ`'s own, or its default.
    """

    kind: Literal["deq"]
    tol: Tolerance | None = Field(None, description="The relative residual to reach.")
    max_iter: Iterations | None = Field(None, description="The most iterations of the forward solve.")
    solver: Literal["auto", "fixed_point", "anderson", "broyden"] | None = Field(None, description="How to solve.")
    on_unconverged: Literal["raise", "warn"] | None = Field(None, description="What to do if `tol` is not reached.")
    backward_tol: Tolerance | None = Field(None, description="`tol`, for the backward solve.")
    backward_max_iter: Iterations | None = Field(None, description="`max_iter`, for the backward solve.")
    phantom_steps: Annotated[Count, AtMost(10_000)] | None = Field(
        None, description="Approximate the gradient by so many steps from the fixed point, with no backward solve."
    )


class DeqReturns(GradReturns):
    output: NestedTensors = Field(None, description="The fixed point.")


KIND = Kind(
    DeqRequest,
    DeqReturns,
    example={**WITH_LOSS, "model": {"format": "source", "source": {"inline": CELL}, "factory": "Cell"}},
    in_pieces=False,  # the solver stops by a batch's worst sample
    row_for_each_sample=True,
)
