"""A block's basis: the eigenvectors V of S = Σ δ·δᵀ, and U of A = Σ a·aᵀ. In it a gradient G is Vᵀ·G·U."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradserve_curvature._errors import NonFiniteError
from gradserve_curvature._kronecker.blocks import Block, Part
from gradserve_curvature._samples.terms import Lookup, Outer

_STRIP = 128  # rows of a covariance that are added to together


@dataclass(frozen=True)
class Basis:
    """Each side is (groups, length, length), or None for the identity."""

    left: Tensor | None
    right: Tensor | None

    def to(self, like: Tensor) -> "Basis":
        return Basis(*(None if side is None else side.to(like) for side in (self.left, self.right)))

    def into(self, matrices: Tensor) -> Tensor:
        matrices = _times(matrices, self.right)
        return matrices if self.left is None else self.left.mT @ matrices

    def out_of(self, matrices: Tensor) -> Tensor:
        return Basis(*(None if side is None else side.mT for side in (self.left, self.right))).into(matrices)

    def gradients(self, parts: Sequence[Part]) -> Tensor:
        """(samples, *the block's shape), which the caller may overwrite."""
        total = self._rotated(parts[0])
        for part in parts[1:]:
            total += self._rotated(part)
        return total

    def squared_sides(self, parts: Sequence[Part]) -> tuple[Tensor, Tensor] | None:
        """With one position (Vᵀ·G·U)² is (Vᵀδ)²·(Uᵀa)²ᵀ, and need not be formed. Each is (groups, samples, side)."""
        if len(parts) > 1 or not isinstance(outer := parts[0], Outer) or outer.left.shape[2] > 1:
            return None
        left, right = _times(outer.left, self.left), _times(outer.right, self.right)
        return left[:, :, 0].transpose(0, 1).square(), right[:, :, 0].transpose(0, 1).square()

    def _rotated(self, part: Part) -> Tensor:
        if isinstance(part, Lookup):
            return replace(part, right=_times(part.right[:, None], self.right)[:, 0]).matrices()
        if isinstance(part, Tensor):
            return part.clone() if self.left is None and self.right is None else self.into(part)
        # Rotating a side before the product costs as many vectors as positions, and after it as the other side is long.
        positions, left_length, right_length = *part.left.shape[2:], part.right.shape[3]
        left_first, right_first = positions < right_length, positions < left_length
        left = _times(part.left, self.left if left_first else None)
        right = _times(part.right, self.right if right_first else None)
        return Basis(None if left_first else self.left, None if right_first else self.right).into(left.mT @ right)


def _times(rows: Tensor, side: Tensor | None) -> Tensor:
    """(k, groups, rows, length) times (groups, length, length)."""
    if side is None:
        return rows
    return rows @ (side[0] if len(side) == 1 else side)


class Covariances:
    """Only the lower triangles, which is all that `eigh` reads. Their scale does not matter."""

    def __init__(self, block: Block, like: Tensor) -> None:
        groups, *lengths = block.shape
        self._name = block.weight
        self._left, self._right = (
            like.new_zeros(groups, length, length) if rotates else None
            for length, rotates in zip(lengths, block.rotates, strict=True)
        )

    def add(self, parts: Sequence[Part]) -> None:
        for part in parts:
            if isinstance(part, Lookup):
                _add_squares(self._right, part.right[:, None])
            elif isinstance(part, Outer):
                _add_squares(self._left, part.left)
                _add_squares(self._right, _without_padding(part))
            else:  # with no δ and a apart, the gradient's own second moments serve (Gupta et al., 2018)
                _add_squares(self._left, part.mT)
                _add_squares(self._right, part)

    @property
    def sides(self) -> tuple[Tensor | None, Tensor | None]:
        return self._left, self._right

    def basis(self) -> Basis:
        return Basis(self._eigenvectors(self._left), self._eigenvectors(self._right))

    def _eigenvectors(self, covariance: Tensor | None) -> Tensor | None:
        if covariance is None:
            return None
        if not covariance.isfinite().all():
            raise NonFiniteError(
                f"The covariance of the inputs or the gradients of {self._name!r} is NaN or infinite.",
                "Look for overflow, which a wider dtype may cure.",
                names=[self._name],
            )
        vectors: Tensor = torch.linalg.eigh(covariance.double()).eigenvectors
        return vectors.to(covariance.dtype).contiguous()


def _without_padding(outer: Outer) -> Tensor:
    """A position with no cotangent adds nothing to a gradient, so its input must not shape the basis."""
    is_live = outer.left.abs().sum(-1, keepdim=True) > 0
    return outer.right if is_live.all() else outer.right * is_live


def _add_squares(covariance: Tensor | None, vectors: Tensor) -> None:
    """Of (samples, groups, positions, length)."""
    if covariance is None:
        return
    if vectors.stride(-1) != 1 and vectors.shape[2] >= _STRIP:  # a convolution's lie sample by sample, and stay so
        stacks = list(vectors)
    else:
        stacks = [vectors.transpose(0, 1).flatten(1, 2)]
    length = covariance.shape[-1]
    strip = max(_STRIP, length // 8) if length > 1.5 * _STRIP else length
    for rows in stacks:
        for first in range(0, length, strip):
            last = first + strip
            covariance[:, first:last, :last].baddbmm_(rows[..., first:last].mT, rows[..., :last])
