"""What the trace and the diagonal share: a sketch of M's range from which any one probe can be left out.

Epperly, Tropp and Webber (2024), "XTrace: making the most of every sample in stochastic trace estimation".
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradserve_curvature._estimators.products import Products
from gradserve_curvature._estimators.vectors import new_rows, orthonormalise
from gradserve_curvature._tensors.spilling import Rows, Spill
from gradserve_curvature._tensors.state import State


class Sketch(NamedTuple):
    """For m probes Ω as rows, ΩM = R·Q and Z = Q·M, where Q has r ≤ m orthonormal rows.

    Without probe i, the projector on the sketched range is Pᵢ = Qᵀ(I − sᵢsᵢᵀ)Q.
    """

    q: Rows
    z: Rows
    r: Tensor
    s: Tensor


@dataclass(eq=False)
class SketchState(State):
    """First `q` fills with ΩM, which is then factored in place. Then `z` fills with Q·M."""

    probes: Rows
    q: Rows
    z: Rows
    r: Tensor | None = None
    filled: int = 0

    @classmethod
    def start(cls, products: Products, draw: Callable[[int], Tensor], spill: Spill | None) -> "SketchState":
        probes, q, z = (new_rows(products.op, products.most // 2, spill) for _ in range(3))
        for number in range(len(probes)):
            probes[number] = draw(number)
        return cls(probes, q, z)

    @property
    def is_done(self) -> bool:
        return self.r is not None and self.filled == len(self.z)

    def step(self, products: Products) -> None:
        rows, images = (self.probes, self.q) if self.r is None else (self.q, self.z)
        taken = slice(self.filled, min(len(rows), self.filled + products.rows_in_a_pass))
        images[taken], self.filled = products(rows[taken, :]), taken.stop
        if self.r is None and self.filled == len(rows):
            self.q, self.r = _factored(self.q)
            self.z, self.filled = self.z[: len(self.q)], 0

    def sketch(self) -> Sketch:
        assert self.r is not None
        return Sketch(self.q, self.z, self.r, _lost_directions(self.r))


def _factored(q: Rows) -> tuple[Rows, Tensor]:
    """Q and R, where R·Q is what `q` held."""
    r, rank = torch.zeros(len(q), len(q), dtype=torch.float64), 0
    for i in range(len(q)):
        row = q[i]
        r[i, :rank], length = orthonormalise(q[:rank], row)
        if length:
            q[rank], r[i, rank] = row, length
            rank += 1
    return q[:rank], r[:, :rank]


def _lost_directions(r: Tensor) -> Tensor:
    """sᵢ is the unit vector orthogonal to every row of R but the i-th, or zero where those rows span everything."""
    if not r.numel():
        return r
    u, sigma, vh = torch.linalg.svd(r, full_matrices=False)
    s = (u * (sigma[0] / sigma).clamp(max=1e30)) @ vh
    is_needed = u.square().sum(1, keepdim=True) > 1 - 1e-12
    return torch.where(is_needed, s / s.norm(dim=1, keepdim=True), 0)
