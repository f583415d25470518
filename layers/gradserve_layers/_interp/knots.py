"""Rows of knots: checked, put in ascending order, and searched."""

import torch
from torch import Tensor

from gradserve_layers._interp.arguments import refuse_knots
from gradserve_layers._interp.search import count_at_most


class Knots:
    """`low` and `high` are each row's ends, and `outer_segments` its first and last segment that has a width."""

    def __init__(self, x: Tensor) -> None:
        self._descending: Tensor | None = None
        self._x = x
        regular = self._is_regular()
        if not regular:
            if (descending := x[..., -1:] < x[..., :1]).any():
                self._descending = descending
                self._x = self.ascending(x)
            span = self._x[..., -1] - self._x[..., 0]
            if not ((self._x.diff() >= 0).all() & ((span > 0) & span.isfinite()).all()):
                refuse_knots(x)
        x = self._x
        self.low, self.high = x[..., :1], x[..., -1:]
        self.repeated_ends = not regular and bool(((x[..., 1:2] == self.low) | (x[..., -2:-1] == self.high)).any())
        if self.repeated_ends:
            self.outer_segments = (x == self.low).sum(-1, keepdim=True) - 1, (x < self.high).sum(-1, keepdim=True) - 1

    def _is_regular(self) -> bool:
        """Whether all rows are finite and strictly ascending: the usual case, for one wait on the device."""
        x = self._x
        if not x.numel():
            return True
        return bool((x.diff().amin() > 0) & (x[..., -1] - x[..., 0]).amax().isfinite())

    def ascending(self, values: Tensor) -> Tensor:
        """`values`, one for each knot, in the order of ascending knots."""
        return values if self._descending is None else torch.where(self._descending, values.flip(-1), values)

    def segment_of(self, xnew: Tensor) -> Tensor:
        """The left knot of the segment that serves each query. That segment always has a width."""
        index = count_at_most(self._x[..., 1:-1], xnew)
        return index.clamp(*self.outer_segments) if self.repeated_ends else index
