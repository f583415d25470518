"""What one use of a parameter adds to each sample's gradient, in the form that is cheapest to hold.

A layer's is Gₙ = Σₜ δₙₜ·aₙₜᵀ over the sample's positions t, where a is the layer's input and δ the cotangent of its
output (Goodfellow, 2015). Axis 0 always runs over the samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad


class Form(NamedTuple):
    """How a tensor is read as one matrix for each group. Its entries lie as (groups, rows, columns)."""

    groups: int
    rows: int
    columns: int
    is_transposed: bool = False  # its rows are the layer's inputs, as in Hugging Face's `Conv1D`

    @property
    def sides(self) -> tuple[int, int]:
        """The lengths of δ and of a."""
        return (self.columns, self.rows) if self.is_transposed else (self.rows, self.columns)

    def matrices(self, stack: Tensor) -> Tensor:
        """From (k, …) to (k, groups, δ's side, a's side)."""
        matrices = stack.reshape(len(stack), self.groups, self.rows, self.columns)
        return matrices.mT if self.is_transposed else matrices

    def flat(self, matrices: Tensor) -> Tensor:
        """The inverse of `matrices`, as (k, entries)."""
        return (matrices.mT if self.is_transposed else matrices).flatten(1)

    def of_transpose(self) -> "Form":
        """Gives the same matrices from the tensor's transpose."""
        return Form(self.groups, self.columns, self.rows, not self.is_transposed)


@dataclass(frozen=True)
class Outer:
    """Σₜ leftₜ·rightₜᵀ. Both are (samples, groups, positions, side)."""

    left: Tensor
    right: Tensor
    form: Form

    def dense(self) -> Tensor:
        first, second = (self.right, self.left) if self.form.is_transposed else (self.left, self.right)
        return (first.mT @ second).flatten(1)

    def products(self, directions: Tensor) -> Tensor:
        """Forming Gₙ costs T + Q multiplications for each entry, and contracting δᵀ·D·a costs T·Q."""
        positions = self.left.shape[2]
        if min(positions, len(directions)) > 1:
            return directions @ self.dense().T
        pushed = torch.einsum("ngti,qgoi->qngto", self.right, self.form.matrices(directions))
        return pushed.mul_(self.left).sum((2, 3, 4))


class Window(NamedTuple):
    """Of a convolution, along each axis."""

    kernel: torch.Size
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


@dataclass(frozen=True)
class Convolved:
    """An `Outer` whose right side is the patches of `images`. Both tensors are (samples, rows, channels, …)."""

    at_outputs: Tensor
    images: Tensor
    window: Window
    form: Form

    @property
    def left(self) -> Tensor:
        return torch.unflatten(self.at_outputs.transpose(1, 2).flatten(2), 1, (self.form.groups, -1)).mT

    def outer(self) -> Outer:
        """The patches are one copy."""
        kernel, stride, padding, dilation = self.window
        images, places = self.images, self.at_outputs.shape[3:]
        if any(padding):
            images = F.pad(images, [side for width in reversed(padding) for side in (width, width)])
        by_sample, by_row, by_channel, *by_place = images.stride()
        within = [step * gap for step, gap in zip(by_place, dilation, strict=True)]
        between = [step * gap for step, gap in zip(by_place, stride, strict=True)]
        samples, rows, channels = images.shape[:3]
        windows = images.as_strided(
            (samples, channels, *kernel, rows, *places), (by_sample, by_channel, *within, by_row, *between)
        )
        return Outer(self.left, windows.reshape(samples, self.form.groups, -1, rows * places.numel()).mT, self.form)

    def dense(self) -> Tensor:
        """With the samples as groups, the weight's own kernel gives each one's gradient, and needs no patches."""
        (kernel, *steps), samples, groups = self.window, len(self.images), self.form.groups
        images, at_outputs = (part.transpose(0, 1).flatten(1, 2) for part in (self.images, self.at_outputs))
        shape = samples * groups * self.form.rows, self.images.shape[2] // groups, *kernel
        of_weight = getattr(grad, f"conv{len(kernel)}d_weight")
        gradients: Tensor = of_weight(images, shape, at_outputs, *steps, samples * groups)
        return gradients.reshape(samples, -1)

    def products(self, directions: Tensor) -> Tensor:
        return directions @ self.dense().T


@dataclass(frozen=True)
class Lookup:
    """An `Outer` whose left side is one-hot. `indices` is (samples, positions), and `right` has a row for each."""

    indices: Tensor
    right: Tensor
    form: Form

    def matrices(self) -> Tensor:
        table = self.right.new_zeros(len(self.right), self.form.sides[0], self.right.shape[-1])
        return table.scatter_add_(1, self.indices[..., None].expand_as(self.right), self.right)[:, None]

    def dense(self) -> Tensor:
        return self.form.flat(self.matrices())

    def products(self, directions: Tensor) -> Tensor:
        tables = self.form.matrices(directions)[:, 0]
        return torch.stack([(table[self.indices] * self.right).sum((1, 2)) for table in tables])


@dataclass(frozen=True)
class Dense:
    """The gradients themselves, as (samples, entries)."""

    values: Tensor

    def dense(self) -> Tensor:
        return self.values

    def products(self, directions: Tensor) -> Tensor:
        return directions @ self.values.T


Term = Outer | Convolved | Lookup | Dense
"""`dense()` is (samples, entries). `products` takes (k, entries), and gives (k, samples)."""


def of_transpose(term: Term, shape: torch.Size) -> Term:
    """From the term of a matrix of that shape to that of its transpose."""
    if isinstance(term, Dense):
        return Dense(term.values.unflatten(1, shape).mT.flatten(1))
    return replace(term, form=term.form.of_transpose())
