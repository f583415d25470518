"""Long vectors, held as rows in the operator's dtype and reduced in float64 a few columns at a time.

Small matrices of coefficients are float64 on the CPU.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradserve_curvature._estimators.products import SymmetricOperator

_STREAM = 0x9E3779B97F4A7C15


class Draws:
    """Random rows from a generator of their own."""

    def __init__(self, op: SymmetricOperator, seed: int) -> None:
        self._op = op
        # Not the stream of torch.manual_seed(seed), which may well have drawn the weights or a start vector.
        self._generator = torch.Generator(op.device).manual_seed((seed + _STREAM) % 2**64)

    def normal(self, *stack: int) -> Tensor:
        op = self._op
        return torch.randn(*stack, op.size, generator=self._generator, dtype=op.dtype, device=op.device)

    def signs(self, *stack: int) -> Tensor:
        op = self._op
        rows = torch.empty(*stack, op.size, dtype=op.dtype, device=op.device)
        return rows.bernoulli_(0.5, generator=self._generator).mul_(2).sub_(1)


def column_blocks(rows: Tensor) -> Iterator[slice]:
    """Blocks small enough for a CPU's cache, or large enough to occupy a GPU."""
    width = max(1024, (2**18 if rows.is_cpu else 2**23) // max(1, len(rows)))
    return (slice(first, first + width) for first in range(0, rows.shape[1], width))


def inner(left: Tensor, right: Tensor) -> Tensor:
    """left·rightᵀ."""
    total = left.new_zeros(len(left), len(right), dtype=torch.float64)
    for block in column_blocks(left):
        total.addmm_(left[:, block].double(), right[:, block].double().T)
    return total.cpu()


def dot(left: Tensor, right: Tensor) -> float:
    return inner(left[None], right[None]).item()


def norm(vector: Tensor) -> float:
    return math.sqrt(dot(vector, vector))


def project_out(rows: Tensor, vector: Tensor) -> Tensor:
    """Take from `vector`, in place, its components along orthonormal rows, and return them."""
    components = inner(rows, vector[None])[:, 0]
    if len(rows):
        vector.addmv_(rows.T, components.to(vector), alpha=-1)
    return components


def orthonormalise(rows: Tensor, vector: Tensor) -> tuple[Tensor, float]:
    """Gram–Schmidt in place: the components along the rows, and the length left, which is 0 if it is only rounding.

    A pass that cancels much is repeated (Daniel, Gragg, Kaufman and Stewart, 1976).
    """
    components = torch.zeros(len(rows), dtype=torch.float64)
    length = norm(vector)
    rounding = torch.finfo(vector.dtype).eps * length
    while length > rounding:
        components += project_out(rows, vector)
        before, length = length, norm(vector)
        if len(rows) == len(vector):
            break
        if length > max(0.7 * before, rounding):
            vector /= length
            return components, length
    return components, 0.0


def recombine(rows: Tensor, mixture: Tensor) -> None:
    """Overwrite the first rows with mixture·rows, without a second copy of them."""
    mixture = mixture.to(rows.device)
    for block in column_blocks(rows):
        rows[: len(mixture), block] = mixture @ rows[:, block].double()
