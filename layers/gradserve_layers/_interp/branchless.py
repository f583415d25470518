"""Interpolation by steps that depend on no value and no size: for `vmap`, for tracing, and for exact integers.

It treats every row as if it might descend and repeat its ends, which the usual way first rules out.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradserve_layers._interp.arguments import refuse_knots, refuse_queries
from gradserve_layers._interp.positions import Positions, may_be_wide
from gradserve_layers._torch_internals import assert_in_graph
from gradserve_layers._traced import is_mapped, running_tracer

BAD_KNOTS = "interp1d's knots must be finite and sorted, and not all equal, in every row."
BAD_QUERIES = "interp1d has a query outside the knots' range, and extrapolate is 'raise'."


class Segments:
    """The segment of each query. `x` and `xnew` are as given, and `knots` and `queries` are the same places."""

    def __init__(self, x: Tensor, xnew: Tensor, knots: Positions, queries: Positions, extrapolate: str) -> None:
        self._descending = knots[-1:] - knots[:1] < 0
        knots = knots.map(self._ascending)
        span, steps = (knots[-1:] - knots[:1]).detach(), (knots[1:] - knots[:-1]).detach()
        knots = _required((steps >= 0) & (span > 0) & span.isfinite(), knots, BAD_KNOTS, _refuse_knots, x)
        low, high = knots[:1], knots[-1:]
        if extrapolate == "raise":
            inside = (queries - low >= 0) & (queries - high <= 0)
            queries = _required(inside, queries, BAD_QUERIES, _refuse_queries, x, xnew)
        self._below, self._past = queries - low < 0, queries - high >= 0
        self._above = queries - high > 0 if extrapolate == "clamp" else None
        if self._above is not None:  # so that an infinite query cannot put NaN in a gradient
            queries = queries.where(~self._below, low).where(~self._above, high)

        self._rows = torch.zeros_like(self._below).sum(-1, keepdim=True)
        knots, queries = knots.map(self._for_each_row), queries.map(self._for_each_row)
        self._first = (knots - low == 0).sum(-1, keepdim=True) - 1
        self._last = (knots - high != 0).sum(-1, keepdim=True) - 1
        if may_be_wide(x) or may_be_wide(xnew):  # with a whole number on either side, x ≤ q is ⌈x⌉ ≤ ⌊q⌋
            keys = knots.whole(torch.ceil), queries.whole(torch.floor)
        else:
            keys = knots.coarse.detach(), queries.coarse.detach()
        index = torch.searchsorted(keys[0].contiguous(), keys[1].contiguous(), right=True) - 1
        self._index = index = index.maximum(self._first).minimum(self._last)
        left, right = knots.map(lambda row: row.gather(-1, index)), knots.map(lambda row: row.gather(-1, index + 1))
        self._t = (queries - left) / (right - left)

    def values(self, y: Tensor) -> Tensor:
        y = self._for_each_row(self._ascending(y))

        def at(index: Tensor) -> Tensor:
            return y.gather(-1, torch.broadcast_tensors(index, y[..., :1])[0])

        result = torch.lerp(at(self._index), at(self._index + 1), self._t)
        # At a repeated end the curve jumps to a value that lies on no segment, and goes on from there.
        jumps_first, jumps_last = self._first > 0, self._last + 2 < torch.ones_like(y).sum(-1, True, dtype=torch.int64)
        result = torch.where(self._below & jumps_first, result - at(self._first) + y[..., :1], result)
        result = torch.where(self._past & jumps_last, result - at(self._last + 1) + y[..., -1:], result)
        if self._above is None:
            return result
        return torch.where(self._below, y[..., :1], torch.where(self._above, y[..., -1:], result))

    def _ascending(self, values: Tensor) -> Tensor:
        return torch.where(self._descending, values.flip(-1), values)

    def _for_each_row(self, tensor: Tensor) -> Tensor:
        broadcast: Tensor = torch.broadcast_tensors(tensor, self._rows)[0]
        return broadcast


def _required(sound: Tensor, places: Positions, message: str, refuse: Callable[..., None], *given: Tensor) -> Positions:
    """`places`, if all is sound. A traced graph keeps the check, with `message` for want of the details."""
    tracer = running_tracer()
    if tracer == "torch.jit.trace":  # it keeps a branch only in a script, and only one whose result is used
        return Positions(torch.jit.script(_checked)(places.coarse, sound, message), places.rest)
    if tracer is not None:
        assert_in_graph(sound.all(), message)
    else:
        _check(refuse, sound, *(tensor.detach() for tensor in given))
    return places


def _checked(tensor: Tensor, sound: Tensor, message: str) -> Tensor:
    if not bool(sound.all()):
        raise ValueError(message)
    return tensor


def _check(refuse: Callable[..., None], sound: Tensor, *given: Tensor) -> None:
    if any(map(is_mapped, (sound, *given))):
        _OnWholeBatch.apply(refuse, sound, *given)  # type: ignore[no-untyped-call]
    elif not sound.all():
        refuse(sound, *given)


def _refuse_knots(_: Tensor, x: Tensor) -> None:
    refuse_knots(x)


def _refuse_queries(inside: Tensor, x: Tensor, xnew: Tensor) -> None:
    refuse_queries(~inside, xnew, x.amin(-1, keepdim=True), x.amax(-1, keepdim=True))


class _OnWholeBatch(torch.autograd.Function):
    """A Function's `vmap` rule is given all the samples, so it may read them. They become the rows' first axis."""

    @staticmethod
    def forward(refuse: Callable[..., None], sound: Tensor, *given: Tensor) -> Tensor:
        _check(refuse, sound, *given)
        return sound.new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(_: Any, axes: tuple[int | None, ...], refuse: Callable[..., None], *tensors: Tensor) -> Any:
        pairs = zip(tensors, axes[1:], strict=True)
        leading = [tensor[None] if axis is None else tensor.movedim(axis, 0) for tensor, axis in pairs]
        rank = leading[0].ndim
        _check(
            refuse,
            *(operand.reshape(len(operand), *[1] * (rank - operand.ndim), *operand.shape[1:]) for operand in leading),
        )
        return torch.empty(0, dtype=torch.bool, device=tensors[0].device), None
