"""Activations and special functions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_TERMS = 12  # of a series, which is taken below 1


def hardsigmoid(self: Tensor) -> Tensor:
    return torch.where(self.abs() < 3, self / 6 + 0.5, (self.detach() / 6 + 0.5).clamp(0, 1))


def sinc(self: Tensor) -> Tensor:
    """Beside 0 the derivatives of sin(t) / t are differences of large terms, and those of its series are not."""
    t = math.pi * self
    is_small = t.detach().abs() < 1
    small, large = torch.where(is_small, t, 0), torch.where(is_small, 1, t)
    square, series = small * small, torch.ones_like(t)
    for k in range(_TERMS, 0, -1):
        series = 1 - series * square / (2 * k * (2 * k + 1))
    return torch.where(is_small, series, large.sin() / large)


def bessel_i1(self: Tensor) -> Tensor:
    return _first_order_bessel(self, torch.special.i1, sign=1)


def bessel_j1(self: Tensor) -> Tensor:
    return _first_order_bessel(self, torch.special.bessel_j1, sign=-1)


def _first_order_bessel(x: Tensor, kernel: Callable[[Tensor], Tensor], sign: int) -> Tensor:
    """As for `sinc`: torch's derivative divides by x."""
    is_small = x.detach().abs() < 1
    small, large = torch.where(is_small, x, 0), torch.where(is_small, 1, x)
    square, series = sign * small * small, torch.ones_like(x)
    for k in range(_TERMS, 0, -1):
        series = 1 + series * square / (4 * k * (k + 1))
    return torch.where(is_small, series * small / 2, kernel(large))


def has_small_entries(self: Tensor) -> bool:
    """Where a derivative that divides by an entry loses digits, and more of them at each order."""
    return bool((self.abs() < 0.05).any())


def identity(self: Tensor) -> Tensor:
    return self.clone()


def shrinks_nothing(lambd: float = 0.5) -> bool:
    """Torch then gives 0 the slope 0."""
    return lambd == 0


def glu(self: Tensor, dim: int = -1) -> Tensor:
    values, gates = self.chunk(2, dim)
    return values * gates.sigmoid()
