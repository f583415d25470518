"""Anderson acceleration (Walker and Ni, 2011), optionally at every few steps only (Pratapa et al., 2016).

The next point is Σ αᵢ f(zᵢ) over the latest iterates, where α minimises ‖Σ αᵢ rᵢ‖ subject to Σ αᵢ = 1.
"""

import torch
from torch import Tensor

from gradserve_layers._deq.ranks import Ranks
from gradserve_layers._deq.solvers.growth import GrowingModes
from gradserve_layers._deq.solvers.interface import Iterate


class Anderson:
    name = "anderson"

    def __init__(self, ranks: Ranks, memory: int = 12, period: int = 1, *, keeps_stable: bool = False) -> None:
        assert memory % period == 0, "the iterates of one period must lie side by side in the history"
        self._ranks, self._memory, self._period, self._keeps_stable = ranks, memory, period, keeps_stable
        self._steps = 0

    def step(self, at: Iterate) -> Tensor:
        if self._steps == 0:
            self._f, self._r = (at.z.new_empty(self._memory, *at.z.shape) for _ in range(2))
            self._gram = at.z.new_empty(len(at.z), self._memory, self._memory)
            self._modes = GrowingModes(len(at.z), self._memory, self._period, at.z) if self._keeps_stable else None
        slot = self._steps % self._memory
        self._f[slot], self._r[slot] = at.f, at.r
        self._steps += 1
        if self._steps % self._period:
            return at.moved_to(at.f)

        known, new = slice(self._steps), slice(slot + 1 - self._period, slot + 1)
        f, r = self._f[known].transpose(0, 1), self._r[known].transpose(0, 1)
        products = self._ranks.total(torch.bmm(r[:, new], r.mT))
        self._gram[:, new, known], self._gram[:, known, new] = products, products.mT
        gram = self._gram[:, known, known]
        alpha = _weights(gram, slot)
        if self._modes is not None:
            alpha = self._modes.allowed(alpha, gram, new, at.residuals)
        return at.moved_to(torch.bmm(alpha.unsqueeze(1), f).squeeze(1))


def _weights(gram: Tensor, latest: int) -> Tensor:
    """α ∝ (R Rᵀ)⁻¹ 1. The ridge is relative to each residual's own length, so it is the same at every scale."""
    squares = gram.diagonal(dim1=1, dim2=2)
    ridge = torch.diag_embed(8 * torch.finfo(gram.dtype).eps * squares)
    alpha = torch.linalg.solve_ex(gram + ridge, squares.amin(1, keepdim=True).expand_as(squares))[0]
    alpha = alpha / alpha.sum(1, keepdim=True)
    plain_step = (torch.arange(gram.shape[1], device=gram.device) == latest).to(gram.dtype)
    # With the strides that the solve leaves, `bmm` would copy row by row.
    return torch.where(alpha.sum(1, keepdim=True).isfinite(), alpha, plain_step).contiguous()
