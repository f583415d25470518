"""How far an iterate is from the fixed point: ‖f - z‖ / ‖f‖, for each sample and each of its scales."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradserve_layers._deq.solvers import Iterate, Task


class Gauge:
    """‖f‖ is held between two bounds that come from the starting point."""

    def __init__(self, z: Tensor, fz: Tensor, task: Task) -> None:
        self._task, self._precision = task, torch.finfo(z.dtype)
        # Easy samples go on improving at no cost while the worst one converges.
        self._settled = min(task.tol, max(task.tol / 10, 10 * self._precision.eps))
        start = self._norms(z)
        # On the way to a fixed point at zero, ‖f‖ shrinks as fast as ‖f - z‖.
        self._floor = (self._precision.eps * start).clamp_min(self._precision.tiny)
        # Far enough out any residual looks small, even that of z + 1, which has no fixed point.
        (self._size,) = task.ranks.largest([float(torch.maximum(start, self._norms(fz)).max())])
        self._ceiling = self._size * max(0.1 / task.tol, 1e3) if task.tol else math.inf
        self._scales = _Scales(start, task) if len(task.widths) > 1 else None

    def measure(self, z: Tensor, fz: Tensor) -> Iterate:
        r = fz - z
        length, size = self._norms(r), self._norms(fz)
        residuals = length / torch.maximum(size, self._floor)
        by_row, units = residuals, None
        if self._scales is not None:
            residuals = residuals.masked_fill(self._scales.have_vanished(size + length), 0)
            by_row, units = residuals.amax(1, keepdim=True), self._scales.units(size)
        *shared, least = torch.stack([by_row.max(), size.max(), by_row.min()]).tolist()
        worst, largest = self._task.ranks.largest(shared)
        if not math.isfinite(largest):
            return Iterate(z, fz, r, math.nan, residuals)
        if largest > self._ceiling:
            (longest,) = self._task.ranks.largest([float(length.max())])
            worst = max(worst, max(longest, self._precision.eps * largest) / self._ceiling)
            residuals = residuals.masked_fill(size > self._ceiling, min(worst, self._precision.max))
            return Iterate(z, fz, r, min(worst, self._precision.max), residuals, None, units)
        worst = min(worst, self._precision.max)  # f(z) = 0 at a z that is not
        return Iterate(z, fz, r, worst, residuals, by_row <= self._settled if least <= self._settled else None, units)

    def has_run_away(self, z: Tensor) -> bool:
        return not float(self._norms(z).max()) < 1e3 * self._size

    def _norms(self, matrix: Tensor) -> Tensor:
        """A column for each scale. The adjoint of a cell that mixes samples is one system, and has one row."""
        widths = self._task.widths
        if len(widths) == 1:
            norms: Tensor = vector_norm(matrix, dim=1, keepdim=True)
        else:
            norms = torch.stack([vector_norm(block, dim=1) for block in matrix.split(widths, 1)], 1)
        return vector_norm(norms, dim=0, keepdim=True) if self._task.is_adjoint and self._task.mixes_samples else norms


class _Scales:
    """The sizes of a state's several scales, as they change during a solve."""

    def __init__(self, start: Tensor, task: Task) -> None:
        self._task, self._start, self._peak = task, start, torch.zeros_like(start)
        self._exponents = torch.zeros_like(start)
        self._units: Tensor | None = None

    def have_vanished(self, size: Tensor) -> Tensor:
        """A scale such as a velocity rises, and falls back to the rounding errors of the others. It is then zero."""
        self._peak = torch.maximum(self._peak, size.nan_to_num(0, 0))
        is_rounding = size <= 16 * self._task.eps * size.amax(1, keepdim=True)
        return self._has_risen() & (100 * size < self._peak) & is_rounding

    def units(self, size: Tensor) -> Tensor | None:
        """Powers of two, which change no digit. They are chosen again only when a size has moved far from its own."""
        size = torch.where(self._has_risen(), self._peak, size)
        exponents = (size / size.amax(1, keepdim=True)).log2().nan_to_num(0, 0, 0).round()
        if self._task.ranks.any(bool(((exponents - self._exponents).abs() > 4).any())):
            self._exponents = exponents
            columns = zip(exponents.exp2().split(1, 1), self._task.widths, strict=True)
            self._units = torch.cat([column.expand(-1, width) for column, width in columns], 1)
        return self._units

    def _has_risen(self) -> Tensor:
        return self._peak > 4 * self._start
