"""Compares a whole batch's derivatives with finite differences, for a Function that cannot be tried on its own."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from gradserve_curvature._autograd.graphs import differentiate, pull_back
from gradserve_curvature._tensors.sums import widened

# While it is open, the variables are moved by the shifts. It gives the batch's loss there, and those variables.
Moved = Callable[[Sequence[Tensor]], AbstractContextManager[tuple[Tensor, list[Tensor]]]]

TOLERANCE = 0.003  # of the derivative's norm


class WholeTrial:
    """Each method gives the relative error, or 0 if it is within the tolerance."""

    def __init__(self, moved: Moved, variables: Sequence[Tensor]) -> None:
        self._moved, generator = moved, torch.Generator().manual_seed(0)
        self._direction = [
            torch.randn(x.shape, generator=generator, device="cpu").to(x) * (x.detach().abs() + 0.01) for x in variables
        ]
        self._eps = max(torch.finfo(x.dtype).eps for x in variables)

    def of_gradient(self) -> float:
        terms = (self._gradient_at(0).conj() * _flat(self._direction)).real
        return self._error(terms.sum(), float(terms.norm()), self._loss_at)

    def of_product(self) -> float:
        with self._at(0) as (loss, variables):
            gradients = differentiate([loss], variables, create_graph=True)
            product = self._filled(pull_back(gradients, variables, self._direction))
        return self._error(product, float(product.norm()), self._gradient_at)

    def of_transpose(self) -> float:
        """Autograd must see that the backward pass is linear in its cotangent u: ∂(u·∇loss)/∂u = ∇loss."""
        with self._at(0) as (loss, variables):
            u = torch.ones_like(loss, requires_grad=True)
            gradients = differentiate([loss], variables, [u], create_graph=True)
            (seen,) = pull_back(gradients, [u], self._direction)
        terms = (self._filled(gradients).conj() * _flat(self._direction)).real
        gap, size = abs(float(terms.sum()) - (0 if seen is None else float(seen))), float(terms.norm())
        return 0 if gap <= max(TOLERANCE, 4 * self._eps) * size else gap / size

    def _error(self, seen: Tensor, size: float, value_at: Callable[[float], Tensor]) -> float:
        """A kink within a step spoils that step's difference, so shorter ones are tried too."""
        errors, longest = [], self._eps ** (1 / 3)
        for h in (longest, longest / 8, longest / 64):
            ahead, behind = value_at(h), value_at(-h)
            difference = (ahead - behind) / (2 * h)
            gap = float((difference - seen).norm())
            if gap <= TOLERANCE * size + self._eps * float(ahead.norm()) / longest:
                return 0
            errors.append(gap / (max(size, float(difference.norm())) or math.inf))
        return min(errors)

    def _loss_at(self, h: float) -> Tensor:
        with self._at(h) as (loss, _):
            return widened(loss.detach()).cpu()

    def _gradient_at(self, h: float) -> Tensor:
        with self._at(h) as (loss, variables):
            return self._filled(differentiate([loss], variables))

    def _at(self, h: float) -> AbstractContextManager[tuple[Tensor, list[Tensor]]]:
        return self._moved([h * part for part in self._direction])

    def _filled(self, parts: Sequence[Tensor | None]) -> Tensor:
        return _flat([0 * like if part is None else part for part, like in zip(parts, self._direction, strict=True)])


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([widened(part.detach()).flatten().cpu() for part in parts])
