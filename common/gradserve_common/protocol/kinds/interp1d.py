"""The kind `interp1d`."""

from typing import Literal

from pydantic import Field

from gradserve_common.protocol.fields import Batch, Request
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import Returns, Tensor, TensorsByName


class Interp1dRequest(Request):
    """The line through `x` and `y`, at `xnew`, and the gradient with respect to each."""

    kind: Literal["interp1d"]
    data: list[Batch] = Field(
        min_length=1, max_length=1, description="One batch: `x`, `y`, `xnew` and, if you like, `grad_output`."
    )
    extrapolate: Literal["linear", "clamp", "raise"] = Field("linear", description="What to do beyond the knots.")


class Interp1dReturns(Returns):
    output: Tensor = Field(description="The values at `xnew`.")
    input_grad: TensorsByName = Field(description="With respect to `x`, `y` and `xnew`.")


KIND = Kind(
    Interp1dRequest,
    Interp1dReturns,
    example={"data": [{"inline": {"x": [0.0, 1.0, 2.0], "y": [0.0, 1.0, 4.0], "xnew": [0.5, 1.5]}}]},
    batch_entries={
        "x": "The knots.",
        "y": "The values at the knots.",
        "xnew": "Where to interpolate.",
        "grad_output": "Shaped like the output. Without it, the gradient is that of the output's sum.",
    },
    required_entries=3,
)
