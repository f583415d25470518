"""Batched linear interpolation along the last axis."""

from typing import Literal

import torch
from torch import Tensor

from gradserve_layers._errors import InputError
from gradserve_layers._interp.arguments import EXTRAPOLATIONS, batch_shape, check_out, check_range
from gradserve_layers._interp.knots import Knots
from gradserve_layers._interp.segments import on_segments


def interp1d(
    x: Tensor,
    y: Tensor,
    xnew: Tensor,
    out: Tensor | None = None,
    extrapolate: Literal["linear", "clamp", "raise"] = "linear",
) -> Tensor:
    """The curve through the points `(x, y)`, at `xnew`: `(..., N)`, `(..., N)` and `(..., P)` give `(..., P)`.

    The axes before the last broadcast. Each row of `x` ascends or descends, and may repeat a knot. At a knot the
    segment to its right counts. Beyond the knots, `extrapolate` extends the outer segments, holds the outer values,
    or raises. The result is also copied to `out`, if given.
    """
    if extrapolate not in EXTRAPOLATIONS:
        raise InputError(f"interp1d has no extrapolate={extrapolate!r}.", f"Choose one of {EXTRAPOLATIONS}.")
    batch = batch_shape(x, y, xnew)
    shape = (*batch, *xnew.shape[-1:])
    dtype = torch.promote_types(torch.promote_types(x.dtype, xnew.dtype), y.dtype)
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    # Half precision cannot hold a difference of knots, nor float32 a timestamp.
    exact = x.is_floating_point() or x.device.type == "mps"
    working = torch.promote_types(dtype.to_real(), torch.float32 if exact else torch.float64)
    x, xnew = x.to(working), torch.atleast_1d(xnew).to(working)
    if out is not None:  # it may be one of the arguments, which the backward pass needs as they were
        x, y, xnew = x.clone(), y.clone(), xnew.clone()

    knots = Knots(x.detach())
    if extrapolate == "raise":
        check_range(xnew.detach(), knots.low, knots.high)
    if y.is_complex():
        parts = (_interpolate(knots, x, it.to(working), xnew, batch, extrapolate) for it in (y.real, y.imag))
        result = torch.complex(*parts)
    else:
        result = _interpolate(knots, x, y.to(working), xnew, batch, extrapolate)
    result = result.to(dtype)
    if result.shape != shape:
        result = result.reshape(shape)
    if out is None:
        return result
    check_out(out, result)
    return out.copy_(result.reshape(out.shape)).reshape(shape) if out.shape != shape else out.copy_(result)


def _interpolate(knots: Knots, x: Tensor, y: Tensor, xnew: Tensor, batch: torch.Size, extrapolate: str) -> Tensor:
    x, y = knots.ascending(x), knots.ascending(y)
    # Where the last knot repeats, the curve jumps to the last value, which belongs to no segment.
    clamp, end = extrapolate == "clamp", knots.high
    index = knots.segment_of(xnew.detach())
    if not clamp and not knots.repeated_ends:
        return on_segments(x, y, xnew, index, batch)
    below, above = xnew < knots.low, xnew > end
    inside = torch.where(below, knots.low, torch.where(above, end, xnew)) if clamp else xnew
    result = on_segments(x, y, inside, index, batch)
    if knots.repeated_ends:
        first, last = knots.outer_segments
        for outside, outer, inner in ((below, y[..., :1], first), (xnew >= end, y[..., -1:], last + 1)):
            rows = y.expand(*batch, -1)
            jump = outer - rows.gather(-1, inner.expand(*batch, 1))
            result = torch.where(outside, result + jump, result)
    if clamp:
        result = torch.where(below, y[..., :1], torch.where(above, y[..., -1:], result))
    return result
