"""Batched linear interpolation along the last axis."""

from typing import Literal

import torch
from torch import Tensor

from gradserve_layers._errors import InputError
from gradserve_layers._interp.arguments import EXTRAPOLATIONS, batch_shape, check_out, check_range
from gradserve_layers._interp.blocks import as_rows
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

    knots, clamp = Knots(x.detach()), extrapolate == "clamp"
    if extrapolate == "raise":
        check_range(xnew.detach(), knots.low, knots.high)
    if y.is_complex():
        parts = (_interpolate(knots, x, it.to(working), xnew, batch, clamp) for it in (y.real, y.imag))
        result = torch.complex(*parts)
    else:
        result = _interpolate(knots, x, y.to(working), xnew, batch, clamp)
    result = result.to(dtype)
    if result.shape != shape:
        result = result.reshape(shape)
    if out is None:
        return result
    check_out(out, result)
    return out.copy_(result.reshape(out.shape)).reshape(shape) if out.shape != shape else out.copy_(result)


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
        first, last = (it.expand(*batch, 1) for it in knots.outer_segments)
        y = y.expand(*batch, -1)
        result = torch.where(xnew < knots.low, result - y.gather(-1, first) + y[..., :1], result)
        result = torch.where(xnew >= knots.high, result - y.gather(-1, last + 1) + y[..., -1:], result)
    if clamp:
        result = torch.where(xnew < knots.low, y[..., :1], torch.where(xnew > knots.high, y[..., -1:], result))
    return result
