"""The spectral radius of the cell's Jacobian. Arnoldi's method finds complex pairs, unlike power iteration."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradserve_layers._deq.adjoint import Product
from gradserve_layers._deq.ranks import Ranks


def spectral_radii(transposed: Product, like: Tensor, steps: int, ranks: Ranks) -> Tensor:
    """For each row of a state `like` this. Rows that interact share one."""
    start = torch.randn(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(0)).to(like.device)
    if not (ranks.are_several or _mixes_rows(transposed, start)):
        return _arnoldi(transposed, start, min(steps, like.shape[1]), ranks)

    def on_one_row(row: Tensor) -> Tensor:
        return transposed(row.view_as(like)).reshape(1, -1)

    steps = steps if ranks.are_several else min(steps, like.numel())
    return _arnoldi(on_one_row, start.view(1, -1), steps, ranks).repeat(len(like))


def _mixes_rows(transposed: Product, vector: Tensor) -> bool:
    """Any two rows differ in some bit of their numbers, so each link shows in one of these products."""
    numbers = torch.arange(len(vector), device=vector.device).unsqueeze(1)
    halves = ((numbers >> bit) % 2 == side for bit in range((len(vector) - 1).bit_length()) for side in (0, 1))
    return any(bool((transposed(vector * half) * ~half).any()) for half in halves)


def _arnoldi(product: Product, vector: Tensor, steps: int, ranks: Ranks) -> Tensor:
    rows, width = vector.shape
    basis, hessenberg = vector.new_zeros(rows, steps + 1, width), vector.new_zeros(rows, steps + 1, steps)

    def length_of(matrix: Tensor) -> Tensor:
        return ranks.total(vector_norm(matrix, dim=1, keepdim=True).square()).sqrt()

    basis[:, 0] = vector / length_of(vector)
    for step in range(steps):
        known, vector = basis[:, : step + 1], product(basis[:, step])
        rounding = 16 * torch.finfo(vector.dtype).eps * length_of(vector)
        for _ in range(2):  # once leaves too much behind
            overlaps = ranks.total(torch.bmm(known, vector.unsqueeze(2)))
            vector = vector - torch.bmm(known.mT, overlaps).squeeze(2)
            hessenberg[:, : step + 1, step] += overlaps.squeeze(2)
        length = length_of(vector)
        hessenberg[:, step + 1, step] = length.squeeze(1)
        basis[:, step + 1] = torch.where(length > rounding, vector / length, 0)
    if not steps:
        return vector.new_zeros(rows)
    radii: Tensor = torch.linalg.eigvals(hessenberg[:, :steps].cpu().double()).abs().amax(1).to(vector)
    return radii
