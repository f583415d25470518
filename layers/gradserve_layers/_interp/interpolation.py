"""Batched linear interpolation along the last axis."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, Literal

import torch
from torch import Tensor

from gradserve_layers._errors import InputError
from gradserve_layers._interp.arguments import EXTRAPOLATIONS, batch_shape, check_out, check_range, check_tensors
from gradserve_layers._interp.blocks import as_rows
from gradserve_layers._interp.branchless import Segments
from gradserve_layers._interp.knots import Knots
from gradserve_layers._interp.positions import Positions, is_wide, may_be_wide
from gradserve_layers._interp.segments import on_segments
from gradserve_layers._traced import is_mapped, running_tracer


def interp1d(
    x: Tensor,
    y: Tensor,
    xnew: Tensor,
    out: Tensor | None = None,
    extrapolate: Literal["linear", "clamp", "raise"] = "linear",
) -> Tensor:
    """The curve through the points `(x, y)`, at `xnew`: `(..., N)`, `(..., N)` and `(..., P)` give `(..., P)`.

    The axes before the last broadcast. At a knot the segment to its right counts.

    Args:
        x: The knots. Each row ascends or descends, and may repeat a knot.
        y: The values at the knots, real or complex.
        xnew: The queries, in any order.
        out: The result is also copied to it, if given.
        extrapolate: Beyond the knots, "linear" extends the outer segments, "clamp" holds the outer values, and "raise"
            raises.

    Examples:
        >>> interp1d(torch.tensor([0.0, 1.0]), torch.tensor([0.0, 10.0]), torch.tensor([0.5, 2.0]))
        tensor([ 5., 20.])
    """
    for argument in (x, y, xnew, out):
        if isinstance(argument, torch.fx.Proxy):  # it has no shape or dtype, so the graph gets one call of this
            call: Tensor = argument.tracer.create_proxy("call_function", interp1d, (x, y, xnew, out, extrapolate), {})
            return call
    check_tensors(x, y, xnew)
    if out is None:
        return interpolate((x, y, xnew), (x, y, xnew), extrapolate)
    copies = x.clone(), y.clone(), xnew.clone()  # `out` may be one, and the backward pass needs them as they were
    result = interpolate(copies, copies, extrapolate)
    check_out(out, result)
    return (
        out.copy_(result.reshape(out.shape)).reshape(result.shape) if out.shape != result.shape else out.copy_(result)
    )


def interpolate(given: Sequence[Tensor], variables: Sequence[Tensor], extrapolate: str) -> Tensor:
    """`interp1d(*given)`, differentiable in `variables`: the same three, or floats in place of integers."""
    if extrapolate not in EXTRAPOLATIONS:
        raise InputError(f"interp1d has no extrapolate={extrapolate!r}.", f"Choose one of {EXTRAPOLATIONS}.")
    x, y, xnew = given
    is_traced = running_tracer() is not None
    batch = batch_shape(x, y, xnew)
    dtype, working = _dtypes(x, y, xnew)
    knots, y, queries = variables[0].to(working), variables[1], variables[2].to(working)
    if not xnew.ndim:
        queries = queries[None]

    if is_traced or not _can_branch(x, xnew, extrapolate):
        each = torch.atleast_1d(xnew)
        curve: Any = Segments(x, each, Positions.of(x, knots), Positions.of(each, queries), extrapolate).values
    else:
        checked = Knots(knots.detach())
        if extrapolate == "raise":
            check_range(queries.detach(), checked.low, checked.high)
        curve = partial(_interpolate, checked, knots, xnew=queries, batch=batch, clamp=extrapolate == "clamp")
    if y.is_complex():
        result = torch.complex(curve(y.real.to(working)), curve(y.imag.to(working)))
    else:
        result = curve(y.to(working))
    return (result if xnew.ndim else result.squeeze(-1)).to(dtype)


def _dtypes(x: Tensor, y: Tensor, xnew: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """That of the result, and the real one to compute in."""
    inexact = [operand.dtype for operand in (x, y, xnew) if operand.is_floating_point() or operand.is_complex()]
    dtype = reduce(torch.promote_types, inexact) if inexact else torch.get_default_dtype()
    # Half precision cannot hold a difference of knots, nor float32 a timestamp.
    needs_float64 = not (x.is_floating_point() and xnew.is_floating_point()) and x.device.type != "mps"
    return dtype, torch.float64 if needs_float64 or dtype in (torch.float64, torch.complex128) else torch.float32


def _can_branch(x: Tensor, xnew: Tensor, extrapolate: str) -> bool:
    """Whether the values that the usual way looks at can be read, and are all floats or fit in one."""
    if is_mapped(x) or (is_mapped(xnew) and (extrapolate == "raise" or may_be_wide(xnew))):
        return False
    if not (is_wide(x) or is_wide(xnew)):
        return True
    if any(operand.dtype == torch.uint64 and (operand.long() < 0).any() for operand in (x, xnew)):
        raise InputError("interp1d got an integer of 2**63 or more.", "Subtract the first knot from x and xnew.")
    return False


def _interpolate(knots: Knots, x: Tensor, y: Tensor, xnew: Tensor, batch: torch.Size, clamp: bool) -> Tensor:
    x, y, shape = knots.ascending(x), knots.ascending(y), (*batch, xnew.shape[-1])
    # Clamped queries are moved inside, so that an infinite one cannot put NaN in a gradient.
    queries = xnew.where(~(xnew < knots.low), knots.low).where(~(xnew > knots.high), knots.high) if clamp else xnew
    index = knots.segment_of(queries.detach(), batch)
    if len(index) > 1 and x.shape[:-1].numel() == y.shape[:-1].numel() == 1 and x.shape[-1] > index.shape[1]:
        # One long curve and many short rows: as one row, so that its gradient is not made once for each.
        result = on_segments(x.reshape(1, -1), y.reshape(1, -1), queries.reshape(1, -1), index.reshape(1, -1))
    else:
        result = on_segments(as_rows(x, batch), as_rows(y, batch), as_rows(queries, batch), index)
    if result.shape != shape:
        result = result.view(shape)
    if knots.outer_segments is not None:
        # At a repeated end the curve jumps to a value that lies on no segment, and goes on from there.
        first, last = (segment.expand(*batch, 1) for segment in knots.outer_segments)
        y = y.expand(*batch, -1)
        result = torch.where(xnew < knots.low, result - y.gather(-1, first) + y[..., :1], result)
        result = torch.where(xnew >= knots.high, result - y.gather(-1, last + 1) + y[..., -1:], result)
    if clamp:
        result = torch.where(xnew < knots.low, y[..., :1], torch.where(xnew > knots.high, y[..., -1:], result))
    return result
