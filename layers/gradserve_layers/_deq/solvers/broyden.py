"""Broyden's method (1965) on r(z) = f(z) - z, with limited memory.

The step is H r, where H = I + Σ uᵢ vᵢᵀ estimates (I - J)⁻¹. After a step s that lowered r by y,
H gains the rank-one term (s - H y) sᵀH / (sᵀH y), so that H y = s.
"""

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from gradserve_layers._deq.solvers.interface import Iterate


class Broyden:
    name = "broyden"

    def __init__(self, memory: int = 32) -> None:
        self._memory = memory
        self._rank = 0
        self._previous: Iterate | None = None

    def step(self, at: Iterate) -> Tensor:
        if self._previous is None:
            rows, width = at.z.shape
            self._u, self._v = (at.z.new_empty(rows, self._memory, width) for _ in range(2))
        else:
            self._update(s=at.z - self._previous.z, y=self._previous.r - at.r)
        self._previous = at
        return at.moved_to(at.z + self._times(self._u, self._v, at.r))

    def _update(self, s: Tensor, y: Tensor) -> None:
        if self._rank == self._memory:
            self._rank = 0  # each term corrects the earlier ones, so none can be dropped alone
        h_y, s_h = self._times(self._u, self._v, y), self._times(self._v, self._u, s)
        pivot = vecdot(s_h, y)
        # A pivot at the level of rounding, as in a row that did not move, says nothing about J.
        sound = pivot.abs() > torch.finfo(s.dtype).eps ** 0.5 * vector_norm(s_h, dim=1) * vector_norm(y, dim=1)
        self._u[:, self._rank] = s - h_y
        self._v[:, self._rank] = s_h / torch.where(sound, pivot, torch.inf).unsqueeze(1)
        self._rank += 1

    def _times(self, u: Tensor, v: Tensor, vector: Tensor) -> Tensor:
        """(I + Σ uᵢ vᵢᵀ) vector."""
        if self._rank == 0:
            return vector
        row = vector.unsqueeze(1)
        return torch.baddbmm(row, torch.bmm(row, v[:, : self._rank].mT), u[:, : self._rank]).squeeze(1)
