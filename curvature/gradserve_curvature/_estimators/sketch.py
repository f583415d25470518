"""What the trace and the diagonal share: a sketch of M's range from which any one probe can be left out.

Epperly, Tropp and Webber (2024), "XTrace: making the most of every sample in stochastic trace estimation".
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradserve_curvature._estimators.products import Products, SymmetricOperator, check_count, finished
from gradserve_curvature._estimators.room import make_room
from gradserve_curvature._estimators.vectors import orthonormalise
from gradserve_curvature._tensors.state import State


class Sketch(NamedTuple):
    """For m probes Ω as rows, ΩM = R·Q and Z = Q·M, where Q has r ≤ m orthonormal rows.

    Without probe i, the projector on the sketched range is Pᵢ = Qᵀ(I − sᵢsᵢᵀ)Q.
    """

    q: Tensor
    z: Tensor
    r: Tensor
    s: Tensor


def planned_products(op: SymmetricOperator, estimator: str, max_products: int) -> int:
    """One for each column where that is affordable, and otherwise two for each probe, of which there must be two."""
    check_count("max_products", max_products, least=min(4, op.size))
    if max_products >= op.size:
        return op.size
    probes = max_products // 2
    # Ω and Q, and R. Z has as many rows again, unless the matrix has a lower rank.
    asked = f"{estimator} with max_products={max_products:,}"
    make_room(op, asked, "Lower max_products", vectors=2 * probes, host_bytes=8 * probes**2)
    return 2 * probes


@dataclass(eq=False)
class SketchState(State):
    """First `q` fills with ΩM, which is then factored in place. Then `z` fills with Q·M."""

    probes: Tensor
    q: Tensor
    r: Tensor | None = None
    z: Tensor | None = None
    filled: int = 0

    @classmethod
    def start(cls, probes: Tensor) -> "SketchState":
        return cls(probes, torch.empty_like(probes))

    @property
    def is_done(self) -> bool:
        return self.z is not None and self.filled == len(self.z)

    def step(self, products: Products) -> None:
        rows, images = (self.probes, self.q) if self.z is None else (self.q, self.z)
        taken = slice(self.filled, self.filled + products.rows_in_a_pass)
        self.filled += len(products(rows[taken], out=images[taken]))
        if self.z is None and self.filled == len(rows):
            self.q, self.r = _factored(self.q)
            self.z, self.filled = torch.empty_like(self.q), 0

    def sketch(self) -> Sketch:
        assert self.z is not None
        assert self.r is not None
        return Sketch(self.q, self.z, self.r, _lost_directions(self.r))


@dataclass(eq=False)
class ColumnsState(State):
    """The exact diagonal, from one product for each column."""

    diagonal: Tensor
    filled: int = 0

    @property
    def is_done(self) -> bool:
        return self.filled == len(self.diagonal)

    def step(self, products: Products) -> None:
        first, size = self.filled, len(self.diagonal)
        units = self.diagonal.new_zeros(min(products.rows_in_a_pass, size - first), size)
        units.diagonal(first).fill_(1)
        self.diagonal[first : first + len(units)] = products(units).diagonal(first)
        self.filled += len(units)


def sketch(products: Products, probes: Tensor) -> Sketch:
    return finished(SketchState.start(probes), products).sketch()


def exact_diagonal(products: Products) -> Tensor:
    op = products.op
    return finished(ColumnsState(torch.empty(op.size, dtype=op.dtype, device=op.device)), products).diagonal


def _factored(q: Tensor) -> tuple[Tensor, Tensor]:
    """Q and R, where R·Q is what `q` held."""
    r, rank = torch.zeros(len(q), len(q), dtype=torch.float64), 0
    for i in range(len(q)):
        r[i, :rank], length = orthonormalise(q[:rank], q[i])
        if length:
            q[rank], r[i, rank] = q[i], length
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
