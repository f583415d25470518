"""What `interp1d` accepts, and what it says about the rest."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from gradserve_layers._errors import InputError, NonFiniteError
from gradserve_layers._traced import is_mapped

EXTRAPOLATIONS = ("linear", "clamp", "raise")


def check_tensors(x: object, y: object, xnew: object) -> None:
    for name, tensor in (("x", x), ("y", y), ("xnew", xnew)):
        if not isinstance(tensor, Tensor):
            raise InputError(f"interp1d got a {type(tensor).__name__} as {name}.", "Convert it with torch.as_tensor.")


def batch_shape(x: Tensor, y: Tensor, xnew: Tensor) -> torch.Size:
    """What the axes before the last broadcast to."""
    if not x.device == y.device == xnew.device:
        raise InputError(
            f"interp1d got x on {x.device}, y on {y.device} and xnew on {xnew.device}.", "Move them to one device."
        )
    if x.is_complex() or xnew.is_complex():
        raise InputError("interp1d got complex x or xnew, which have no order.", "Only y may be complex.")
    if not x.ndim or not y.ndim or x.shape[-1] != y.shape[-1]:
        raise _shape_error(x, y, xnew, "x and y differ in their last axis", "Put the knots on the last axis of both.")
    if x.shape[-1] < 2:
        raise _shape_error(x, y, xnew, "there is no segment", "Give at least two knots, on the last axis.")
    if x.shape[:-1] == y.shape[:-1] == xnew.shape[:-1]:
        return x.shape[:-1]
    try:
        # Not torch.broadcast_shapes, whose first call imports SymPy.
        rows = (tensor.new_empty(()).expand(tensor.shape[:-1]) for tensor in (x, y, xnew))
        return torch.Size(torch.broadcast_tensors(*rows)[0].shape)
    except RuntimeError:
        hint = "Give each of those axes one size, or size 1. For one query per row, pass xnew[..., None]."
        raise _shape_error(x, y, xnew, "the axes before the last do not broadcast", hint) from None


def _shape_error(x: Tensor, y: Tensor, xnew: Tensor, fault: str, hint: str) -> InputError:
    return InputError(
        f"interp1d got x of shape {tuple(x.shape)}, y of {tuple(y.shape)} and xnew of {tuple(xnew.shape)}: {fault}.",
        hint,
        shapes={"x": list(x.shape), "y": list(y.shape), "xnew": list(xnew.shape)},
    )


def check_out(out: Tensor, result: Tensor) -> None:
    if is_mapped(result) and not is_mapped(out):
        raise InputError("Under vmap, interp1d has a result for each sample, and only one out.", "Leave out away.")
    if out.numel() != result.numel() or not torch.can_cast(result.dtype, out.dtype) or out.device != result.device:
        got, needed = (f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}" for tensor in (out, result))
        raise InputError(f"interp1d's out is {got}, and the result is {needed}.", "Leave out away, or make it match.")


def refuse_knots(x: Tensor) -> NoReturn:
    """Name the first fault of knots that are known to have one."""
    x = x.detach().cpu()
    x = x if x.is_floating_point() else x.long()
    if not x.isfinite().all():
        *row, knot = at = _first(~x.isfinite())
        raise NonFiniteError(
            f"interp1d's knot {knot} in {_row('x', row)} is {x[at].item()}.",
            "Knots must be finite. To pad a short row, repeat its last knot and value.",
            row=row,
            knot=knot,
        )
    before, after = x[..., :-1], x[..., 1:]
    # The ends give the direction; where they are equal, any step down is a fault.
    backwards = torch.where(x[..., -1:] < x[..., :1], after > before, after < before)
    if backwards.any():
        *row, knot = _first(backwards)
        knots = list(map(_shown, x[tuple(row)].tolist()))
        raise InputError(
            f"interp1d's knots are not sorted in {_row('x', row)}: they run from {knots[0]} to {knots[-1]}, "
            f"but knot {knot} is {knots[knot]} and knot {knot + 1} is {knots[knot + 1]}.",
            "Sort them, and y with them: x, order = x.sort(); y = y.take_along_dim(order, -1). "
            "Learned knots stay sorted as the cumsum of a softplus.",
            row=row,
            knot=knot + 1,
        )
    if (flat := x[..., -1] == x[..., 0]).any():
        row = list(_first(flat))
        raise InputError(
            f"interp1d's knots in {_row('x', row)} are all {_shown(x[(*row, 0)].item())}.",
            "Give at least two different knots. If rounding made them equal, use float64.",
            row=row,
        )
    row = list(_first((x[..., -1] - x[..., 0]).isinf()))
    raise NonFiniteError(
        f"The span of interp1d's knots in {_row('x', row)} overflows {x.dtype}.", "Scale x and xnew down.", row=row
    )


def check_range(xnew: Tensor, low: Tensor, high: Tensor) -> None:
    outside = ~((xnew >= low) & (xnew <= high))
    if outside.any():
        refuse_queries(outside, xnew, low, high)


def refuse_queries(outside: Tensor, xnew: Tensor, low: Tensor, high: Tensor) -> NoReturn:
    *row, query = at = _first(outside.cpu())
    value, start, end = (bound.expand(outside.shape)[at].item() for bound in (xnew, low, high))
    raise InputError(
        f"interp1d's query {query} in {_row('xnew', row)} is {_shown(value)}, outside the knots' range "
        f"[{_shown(start)}, {_shown(end)}]; {int(outside.sum())} of {outside.numel()} queries are out of range.",
        'Widen the knots, or pass extrapolate="linear" or "clamp".',
        row=row,
        query=query,
    )


def _shown(number: float) -> str:
    """Timestamps differ only in their last digits."""
    return str(int(number)) if abs(number) < 2**64 and number == int(number) else f"{number:.9g}"


def _first(mask: Tensor) -> tuple[int, ...]:
    return tuple(map(int, mask.nonzero()[0]))


def _row(name: str, row: Sequence[int]) -> str:
    return f"row {row[0] if len(row) == 1 else tuple(row)} of {name}" if row else name
