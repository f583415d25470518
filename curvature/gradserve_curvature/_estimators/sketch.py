"""What the trace and the diagonal share: a sketch of M's range from which any one probe can be left out.

Epperly, Tropp and Webber (2024), "XTrace: making the most of every sample in stochastic trace estimation".
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gradserve_curvature._estimators.products import Products, SymmetricOperator, check_count
from gradserve_curvature._estimators.room import make_room
from gradserve_curvature._estimators.vectors import orthonormalise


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


def sketch(products: Products, probes: Tensor) -> Sketch:
    q, rank = products(probes), 0
    r = torch.zeros(len(probes), len(probes), dtype=torch.float64)
    for i in range(len(probes)):
        r[i, :rank], length = orthonormalise(q[:rank], q[i])
        if length:
            q[rank], r[i, rank] = q[i], length
            rank += 1
    q, r = q[:rank], r[:, :rank]
    return Sketch(q, products(q), r, _lost_directions(r))


def exact_diagonal(products: Products) -> Tensor:
    op = products.op
    diagonal = torch.empty(op.size, dtype=op.dtype, device=op.device)
    for first in range(0, op.size, products.rows_in_a_pass):
        units = diagonal.new_zeros(min(products.rows_in_a_pass, op.size - first), op.size)
        units.diagonal(first).fill_(1)
        diagonal[first : first + len(units)] = products(units).diagonal(first)
    return diagonal


def _lost_directions(r: Tensor) -> Tensor:
    """sᵢ is the unit vector orthogonal to every row of R but the i-th, or zero where those rows span everything."""
    if not r.numel():
        return r
    u, sigma, vh = torch.linalg.svd(r, full_matrices=False)
    s = (u * (sigma[0] / sigma).clamp(max=1e30)) @ vh
    is_needed = u.square().sum(1, keepdim=True) > 1 - 1e-12
    return torch.where(is_needed, s / s.norm(dim=1, keepdim=True), 0)
