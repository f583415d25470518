"""What the two passes of a fit add up, for a group of blocks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from gradserve_curvature._kronecker.basis import Basis, Covariances
from gradserve_curvature._kronecker.blocks import Block
from gradserve_curvature._samples.gradients import SampleGradients
from gradserve_curvature._sweep.totals import Totals
from gradserve_curvature._tensors.flat import flat_dtype


def like(block: Block, parameters: Mapping[str, Tensor]) -> Tensor:
    """Has the device and the dtype of the block's sums."""
    weight = parameters[block.weight]
    return weight.new_empty(0, dtype=flat_dtype([weight]), requires_grad=False)


class GroupCovariances:
    def __init__(self, blocks: Sequence[Block], parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._of = {block: Covariances(block, like(block, parameters)) for block in blocks}

    def add(self, gradients: SampleGradients) -> None:
        for block, covariance in self._of.items():
            if any(block.rotates):
                for _, parts in block.parts(gradients, self._parameters, sides_apart=True):
                    covariance.add(parts)

    def value(self) -> list[Tensor]:
        return [side for covariance in self._of.values() for side in covariance.sides if side is not None]

    def merge(self, later: list[Tensor], /) -> None:
        for own, other in zip(self.value(), later, strict=True):
            own.add_(other.to(own))

    def bases(
        self, keep: Callable[[Tensor], Tensor], progress: Callable[[int, int], None]
    ) -> list[list[Tensor | None]]:
        """The two sides of each. A covariance is let go as soon as it has given its own."""
        blocks, bases = list(self._of), []
        for block in blocks:
            basis = self._of.pop(block).basis()
            bases.append([None if side is None else keep(side) for side in (basis.left, basis.right)])
            progress(len(bases), len(blocks))
        return bases


class GroupSquares:
    """Σₙ (Vᵀ·G̃ₙ·U)² for each block, and what it is to be divided by."""

    def __init__(self, blocks: Sequence[Block], parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self.sums = {block: like(block, parameters).new_zeros(block.shape) for block in blocks}
        self.samples, self.loss, self.weight, self.is_mean = 0, 0.0, 0.0, False
        self.columns = 0

    def count(self, samples: int, columns: int) -> None:
        self.samples, self.columns = self.samples + samples, max(self.columns, columns)

    def add(self, bases: Mapping[Block, Basis], gradients: SampleGradients, weight: float) -> None:
        for block, basis in bases.items():
            for _, parts in block.parts(gradients, self._parameters):
                if sides := basis.squared_sides(parts):
                    self.sums[block].baddbmm_(sides[0].mT, sides[1], alpha=weight)
                else:
                    self.sums[block].add_(basis.gradients(parts).square_().sum(0), alpha=weight)

    def add_totals(self, totals: Totals) -> None:
        self.loss, self.weight, self.is_mean = self.loss + totals.loss, self.weight + totals.weight, totals.is_mean

    def value(self) -> tuple[Any, ...]:
        return list(self.sums.values()), self.samples, self.columns, self.loss, self.weight, self.is_mean

    def merge(self, later: tuple[Any, ...], /) -> None:
        sums, samples, columns, loss, weight, is_mean = later
        for own, other in zip(self.sums.values(), sums, strict=True):
            own.add_(other.to(own))
        self.count(samples, columns)
        self.add_totals(Totals(loss=loss, weight=weight, is_mean=self.is_mean or is_mean))
