"""Anderson acceleration (Walker and Ni, 2011), optionally at every few steps only (Pratapa et al., 2016).

The next point is Σ αᵢ f(zᵢ) over the latest iterates, where α minimises ‖Σ αᵢ rᵢ‖ subject to Σ αᵢ = 1.
"""

import torch
from torch import Tensor

from gradserve_layers._deq.solvers.interface import Iterate


class Anderson:
    name = "anderson"

    def __init__(self, memory: int = 8, period: int = 1) -> None:
        self._memory, self._period = memory, period
        self._steps = 0

    def step(self, at: Iterate) -> Tensor:
        if self._steps == 0:
            rows, width = at.z.shape
            self._f, self._r = (at.z.new_empty(rows, self._memory, width) for _ in range(2))
        slot = self._steps % self._memory
        self._f[:, slot], self._r[:, slot] = at.f, at.r
        self._steps += 1
        if self._steps == 1 or self._steps % self._period:
            return at.moved_to(at.f)
        f, r = self._f[:, : self._steps], self._r[:, : self._steps]
        return at.moved_to(torch.bmm(_weights(r, slot).unsqueeze(1), f).squeeze(1))

    def retreat(self) -> None:
        return None


def _weights(r: Tensor, latest: int) -> Tensor:
    """α ∝ (R Rᵀ)⁻¹ 1. The ridge is relative to each residual's own length, so it is the same at every scale."""
    gram = torch.bmm(r, r.mT)
    squares = gram.diagonal(dim1=1, dim2=2)
    squares.mul_(1 + 8 * torch.finfo(r.dtype).eps)
    alpha = torch.linalg.solve_ex(gram, squares.amin(1, keepdim=True).expand_as(squares)).result
    alpha = alpha / alpha.sum(1, keepdim=True)
    plain_step = (torch.arange(r.shape[1], device=r.device) == latest).to(r.dtype)
    return torch.where(alpha.sum(1, keepdim=True).isfinite(), alpha, plain_step)
