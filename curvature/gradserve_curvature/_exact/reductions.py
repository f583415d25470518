"""Distances, products and the softmax family."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def cdist(x1: Tensor, x2: Tensor, p: float = 2) -> Tensor:
    return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, [-1])


def has_coinciding_points(result: Tensor) -> bool:
    """As far as distances that come from matrix products can tell. Torch's second derivative divides by them."""
    return bool(result.numel() and result.min() <= 8 * torch.finfo(result.dtype).eps ** 0.5 * result.max())


def pdist(self: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(self), len(self), 1, device=self.device)
    return vector_norm(self[first] - self[second], p, [-1])


def shortest_length(dtype: torch.dtype) -> float:
    """Stands for a Euclidean length of 0, so that its square has the right derivatives. Its fifth power is a float."""
    return 1e-30 if dtype == torch.float64 else 1e-7


def vector_norm(self: Tensor, ord: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    axes = list(dim or range(self.dim()))
    if ord == 0 or not self.numel():
        return self.sgn().abs().sum(axes, keepdim)
    if math.isinf(ord):
        return self.abs().amax(axes, keepdim) if ord > 0 else self.abs().amin(axes, keepdim)
    if ord == 2:
        squares = (self * self.conj()).real.sum(axes, keepdim)
        return torch.where(squares == 0, squares + shortest_length(squares.dtype) ** 2, squares).sqrt()
    is_nonzero = self.detach() != 0
    powers = torch.where(is_nonzero, self, 1).abs() ** ord * is_nonzero
    is_positive = is_nonzero.sum(axes, keepdim) > 0 if ord > 0 else (~is_nonzero).sum(axes, keepdim) == 0
    return torch.where(is_positive, powers.sum(axes, keepdim), 1) ** (1 / ord) * is_positive


def is_not_euclidean(ord: float = 2) -> bool:
    return ord != 2


def renorm(self: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    norms = vector_norm(self, p, [axis for axis in range(self.dim()) if axis != dim % self.dim()], keepdim=True)
    return self * torch.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


def cumprod(self: Tensor, dim: int) -> Tensor:
    """Torch's derivatives of both products divide by each factor."""
    return _scan(torch.mul, self, dim)


def prod(self: Tensor, output_shape: torch.Size, dim: int | None = None) -> Tensor:
    factors = self.flatten() if dim is None else torch.atleast_1d(self).movedim(dim, 0)
    while (half := len(factors) // 2) > 0:
        factors = torch.cat([factors[:half] * factors[half : 2 * half], factors[2 * half :]])
    return factors.reshape(output_shape).clone()


# Torch's forward mode of the next five overwrites a tensor that a backward pass then needs.


def logsumexp(self: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    shift = _largest(self, dim)
    total = (self - shift).exp().sum(list(dim), keepdim)
    return total.log() + shift.reshape(total.shape)


def logcumsumexp(self: Tensor, dim: int) -> Tensor:
    return _scan(lambda a, b: logsumexp(torch.stack([a, b]), [0]), self, dim)


def log_softmax(self: Tensor, dim: int) -> Tensor:
    shifted = self - _largest(self, [dim])
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def softmax(self: Tensor, dim: int) -> Tensor:
    weights = (self - _largest(self, [dim])).exp()
    return weights / weights.sum(dim, keepdim=True)


def masked_softmax(self: Tensor, dim: int) -> Tensor:
    """Zeros for a row that is all -inf."""
    weights = (self - _largest(self, [dim])).exp()
    total = weights.sum(dim, keepdim=True)
    return weights / torch.where(total == 0, 1, total)


def _largest(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.detach().real.amax(list(axes), keepdim=True).nan_to_num(0, 0, 0)


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """By doubling the span of each partial result (Hillis and Steele, 1986)."""
    partial, span = torch.atleast_1d(x).movedim(dim, 0), 1
    while span < len(partial):
        partial, span = torch.cat([partial[:span], combine(partial[span:], partial[:-span])]), 2 * span
    scanned: Tensor = partial.movedim(0, dim).reshape(x.shape)
    return scanned.clone(memory_format=torch.contiguous_format)
