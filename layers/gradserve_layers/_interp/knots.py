"""Rows of knots: checked, put in ascending order, and searched."""

from functools import cached_property

import torch
from torch import Tensor

from gradserve_layers._interp.arguments import refuse_knots
from gradserve_layers._interp.blocks import as_rows
from gradserve_layers._interp.search import find_segments


class Knots:
    """`low` and `high` are each row's ends.

    If an end repeats anywhere, `outer_segments` are each row's first and last segment that has a width.
    """

    def __init__(self, x: Tensor) -> None:
        self._descending: Tensor | None = None
        self.outer_segments: tuple[Tensor, Tensor] | None = None
        if not _strictly_ascending(x):
            if (descending := x[..., -1:] < x[..., :1]).any():
                self._descending = descending
            given, x = x, self.ascending(x)
            span = x[..., -1] - x[..., 0]
            if not ((x.diff().amin() >= 0) & (span.amin() > 0) & span.amax().isfinite()):
                refuse_knots(given)
            at_low, at_high = x == x[..., :1], x == x[..., -1:]
            if (at_low[..., 1] | at_high[..., -2]).any():
                self.outer_segments = at_low.sum(-1, keepdim=True) - 1, (~at_high).sum(-1, keepdim=True) - 1
        self._x = x

    @cached_property
    def low(self) -> Tensor:
        return self._x[..., :1]

    @cached_property
    def high(self) -> Tensor:
        return self._x[..., -1:]

    def ascending(self, values: Tensor) -> Tensor:
        """`values`, one for each knot, in the order of ascending knots."""
        return values if self._descending is None else torch.where(self._descending, values.flip(-1), values)

    def segment_of(self, xnew: Tensor, batch: torch.Size) -> Tensor:
        """The left knot of the segment that serves each query, as rows. That segment always has a width."""
        if self._x.shape[:-1].numel() == 1:  # then queries that several curves share are looked up once
            index = find_segments(self._x.reshape(1, -1), as_rows(xnew, xnew.shape[:-1]))
            index = as_rows(index.view(xnew.shape), batch)
        else:
            index = find_segments(as_rows(self._x, batch), as_rows(xnew, batch))
        if self.outer_segments is None:
            return index
        first, last = self.outer_segments
        return index.clamp(as_rows(first, batch), as_rows(last, batch))


def _strictly_ascending(x: Tensor) -> bool:
    """Whether all rows are that, with a span far from overflow: the usual case, for one wait on the device."""
    if not x.numel():
        return True
    # Not by `tolist`, which off the CPU fails inside `torch.func` on torch 2.10.
    narrowest, widest = x.diff().aminmax()
    limit = torch.finfo(x.dtype).max / x.shape[-1]
    if x.is_cpu:  # where reading a number costs less than an operation
        return narrowest.item() > 0 and widest.item() < limit
    return bool((narrowest > 0) & (widest < limit))
