"""The kinds that give a gradient."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gradserve_common.protocol.counts import AtMost
from gradserve_common.protocol.files import Tensors
from gradserve_common.protocol.requests.base import (
    FEW_PATTERNS,
    Count,
    FreshNoise,
    LossRequest,
    Pattern,
    Request,
    Tolerance,
    WrtRequest,
)

Iterations = Annotated[Count, AtMost(1_000_000)]


class GradRequest(WrtRequest, FreshNoise):
    """The gradient of the loss."""

    kind: Literal["grad"]
    per_sample: bool = False


class DeqRequest(LossRequest, FreshNoise):
    """The fixed point of the model, a cell `f(z, x)` or a `DEQ`, and the gradient through it.

    An option that is left out is the `DEQ`'s own, or its default.
    """

    kind: Literal["deq"]
    tol: Tolerance | None = None
    max_iter: Iterations | None = None
    solver: Literal["auto", "fixed_point", "anderson", "broyden"] | None = None
    on_unconverged: Literal["raise", "warn"] | None = None
    backward_tol: Tolerance | None = None
    backward_max_iter: Iterations | None = None
    phantom_steps: Annotated[Count, AtMost(10_000)] | None = None


class InvertibleRequest(LossRequest, FreshNoise):
    """The gradient through a model that has an inverse, with its activations rebuilt instead of stored."""

    kind: Literal["invertible"]
    exact: bool | None = None
    tol: Tolerance | None = None
    direction: Literal["forward", "inverse"] = "forward"

    @model_validator(mode="after")
    def _direction_applies(self) -> Self:
        if self.objective is not None and self.direction != "forward":
            raise ValueError("direction does not apply with an objective, which calls model.inverse itself")
        return self


class Interp1dRequest(Request):
    """Linear interpolation of one batch: `x`, `y`, `xnew` and, if you like, `grad_output`."""

    kind: Literal["interp1d"]
    data: Annotated[list[Tensors], Field(min_length=1, max_length=1)]
    extrapolate: Literal["linear", "clamp", "raise"] = "linear"


class ProbeRequest(LossRequest, FreshNoise):
    """The gradient at the outputs of chosen modules, which may be replaced on its way back."""

    kind: Literal["probe"]
    taps: Annotated[list[Pattern], FEW_PATTERNS] = Field(default_factory=list)
    replace: Tensors | None = None
