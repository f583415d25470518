"""Softmax and its logarithm, for which torch's second derivative takes the exponentials again in every product."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._rules.rule import Rule, Tensors, Wanted
from gradserve_curvature._torch_internals import softmax_backward


def softmax(input: Tensor, dim: int | None = None, *, _stacklevel: int = 3, dtype: Any = None) -> Tensor | None:
    if dim is None or dtype not in (None, input.dtype):
        return None
    return Softmax(dim).attach(input.detach().softmax(dim), input.clone())  # a model is free to overwrite its input


def log_softmax(input: Tensor, dim: int | None = None, *, _stacklevel: int = 3, dtype: Any = None) -> Tensor | None:
    if dim is None or dtype not in (None, input.dtype):
        return None
    return _LogSoftmax(dim).attach(input.detach().log_softmax(dim), input.clone())


def cross_entropy(input: Tensor, target: Tensor, *, label_smoothing: float = 0.0, **options: Any) -> Tensor | None:
    if label_smoothing or target.dtype != torch.int64 or input.dim() < 2 or target.dim() != input.dim() - 1:
        return None
    log_p = log_softmax(input, 1)
    return None if log_p is None else F.nll_loss(log_p, target, **options)


@dataclass
class Softmax(Rule):
    """ẏ = y·(ẋ − ⟨ẋ, y⟩). With c = g − ⟨g, y⟩, the derivative of ⟨ẏ, g⟩ by x is ẏ·c − y·⟨ẏ, c⟩."""

    dim: int

    def formula(self, *inputs: Tensor) -> Tensor:
        return inputs[0].softmax(self.dim)

    def constants(self, y: Tensor, inputs: Tensors) -> Tensors:
        return (y,)

    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        return (softmax_backward(g, constants[0], self.dim, g.dtype),)

    def product_constants(self, g: Tensor, inputs: Tensors, constants: Tensors) -> Tensors:
        return (g - (g * constants[0]).sum(self.dim, keepdim=True),)

    def product(self, tangents: Tensors, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        (dx,), (y, c) = tangents, constants
        dy = softmax_backward(dx, y, self.dim, dx.dtype)
        if not wanted[1]:
            return dy, None
        dy_c = dy * c
        return dy, dy_c.addcmul_(y, dy_c.sum(self.dim, keepdim=True), value=-1)


@dataclass
class _LogSoftmax(Rule):
    """With p = exp y, ẏ = ẋ − ⟨ẋ, p⟩, and the derivative of ⟨ẏ, g⟩ by x is −p·ẏ·Σg."""

    dim: int

    def formula(self, *inputs: Tensor) -> Tensor:
        return inputs[0].log_softmax(self.dim)

    def constants(self, y: Tensor, inputs: Tensors) -> Tensors:
        return (y.exp(),)

    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        return (torch.addcmul(g, constants[0], g.sum(self.dim, keepdim=True), value=-1),)

    def product_constants(self, g: Tensor, inputs: Tensors, constants: Tensors) -> Tensors:
        return (-g.sum(self.dim, keepdim=True),)

    def product(self, tangents: Tensors, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        (dx,), (p, minus_sum_g) = tangents, constants
        dy = dx - (dx * p).sum(self.dim, keepdim=True)
        return dy, (dy * p).mul_(minus_sum_g) if wanted[1] else None
