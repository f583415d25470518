"""Long vectors, held as rows in the operator's dtype and reduced in float64 a few columns at a time.

Small matrices of coefficients are float64 on the CPU.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradserve_curvature._estimators.products import SymmetricOperator
from gradserve_curvature._tensors.spilling import Rows, Spill

_STREAM = 0x9E3779B97F4A7C15
_LATEST, _FEW = 2, 8  # rows
_RUN = 2048  # of entries, whose sum rounds little more than one of them does


class Draws:
    """Numbered random vectors. Each has a generator of its own, so it is the same whenever it is drawn."""

    def __init__(self, op: SymmetricOperator, seed: int) -> None:
        self._op, self._seed = op, seed

    def normal(self, number: int) -> Tensor:
        op = self._op
        return torch.randn(op.size, generator=self._generator(number), dtype=op.dtype, device=op.device)

    def signs(self, number: int) -> Tensor:
        row = torch.empty(self._op.size, dtype=self._op.dtype, device=self._op.device)
        return row.bernoulli_(0.5, generator=self._generator(number)).mul_(2).sub_(1)

    def _generator(self, number: int) -> torch.Generator:
        # Not the stream of torch.manual_seed(seed), which may well have drawn the weights or a start vector.
        return torch.Generator(self._op.device).manual_seed((self._seed + (number + 1) * _STREAM) % 2**64)


def new_rows(op: SymmetricOperator, count: int, spill: Spill | None) -> Rows:
    if spill is None:
        return torch.empty(count, op.size, dtype=op.dtype, device=op.device)
    return spill.rows(count, op.size, op.dtype, op.device)


def stacked(vectors: list[Tensor]) -> Tensor:
    """One alone is not copied."""
    return vectors[0][None] if len(vectors) == 1 else torch.stack(vectors)


def column_blocks(rows: Rows) -> Iterator[slice]:
    """Blocks small enough for a CPU's cache, or large enough to be worth reading from a file, or to occupy a GPU."""
    entries = 2**23 if rows.device.type != "cpu" else 2**18 if isinstance(rows, Tensor) else 2**19
    width = max(1024, entries // max(1, len(rows)))
    return (slice(first, first + width) for first in range(0, rows.shape[1], width))


def inner(left: Rows, right: Rows) -> Tensor:
    """left·rightᵀ."""
    total = torch.zeros(len(left), len(right), dtype=torch.float64, device=left.device)
    for block in column_blocks(left):
        total.addmm_(left[:, block].double(), right[:, block].double().T)
    return total.cpu()


def add_combination(vector: Tensor, rows: Rows, coefficients: Tensor) -> None:
    coefficients = coefficients.to(vector)
    if isinstance(rows, Tensor):
        vector.addmv_(rows.T, coefficients)
    else:
        for block in column_blocks(rows):
            vector[block].addmv_(rows[:, block].T, coefficients)


def combinations(mixture: Tensor, rows: Rows) -> Tensor:
    """mixture·rows."""
    mixture = mixture.to(rows.device, rows.dtype)
    if isinstance(rows, Tensor):
        return mixture @ rows
    mixed = mixture.new_empty(len(mixture), rows.size)
    for block in column_blocks(rows):
        mixed[:, block] = mixture @ rows[:, block]
    return mixed


def dot(left: Tensor, right: Tensor) -> float:
    return inner(left[None], right[None]).item()


def norm(vector: Tensor) -> float:
    return math.sqrt(dot(vector, vector))


def project_out(rows: Rows, vector: Tensor) -> Tensor:
    """Take from `vector`, in place, its components along orthonormal rows, and return them."""
    is_many_in_memory = len(rows) > _FEW and isinstance(rows, Tensor) and rows.is_cpu
    components = _along(rows[:, :], vector) if is_many_in_memory else inner(rows, vector[None])[:, 0]
    if len(rows):
        add_combination(vector, rows, -components)
    return components


def _along(rows: Tensor, vector: Tensor) -> Tensor:
    """rows·vector. Only the sums of short runs are widened, which takes a quarter of the time of widening the rows."""
    whole = len(vector) - len(vector) % _RUN
    runs = torch.unflatten(rows[:, :whole], 1, (whole // _RUN, _RUN)).permute(1, 2, 0)
    total = (vector[:whole].reshape(whole // _RUN, 1, _RUN) @ runs).sum((0, 1), dtype=torch.float64)
    return total + inner(rows[:, whole:], vector[None, whole:])[:, 0]


def orthonormalise(rows: Rows, vector: Tensor) -> tuple[Tensor, float]:
    """Gram–Schmidt in place: the components along the rows, and the length left, which is 0 if it is only rounding.

    A pass that cancels much is repeated (Daniel, Gragg, Kaufman and Stewart, 1976).
    """
    components = torch.zeros(len(rows), dtype=torch.float64)
    length = norm(vector)
    rounding = torch.finfo(vector.dtype).eps * length
    if len(rows) > _FEW and length:
        # A Lanczos product lies mostly along these. With that gone first, one pass over all the rows is enough.
        components[-_LATEST:] = project_out(rows[len(rows) - _LATEST :], vector)
        length = norm(vector)
    while length > rounding:
        components += project_out(rows, vector)
        before, length = length, norm(vector)
        if len(rows) == len(vector):
            break
        if length > max(0.7 * before, rounding):
            vector /= length
            return components, length
    return components, 0.0


def recombine(rows: Rows, mixture: Tensor) -> None:
    """Overwrite the first rows with mixture·rows, without a second copy of them."""
    mixture = mixture.to(rows.device)
    for block in column_blocks(rows):
        rows[: len(mixture), block] = mixture @ rows[:, block].double()
