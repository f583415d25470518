"""From EKFAC's inverse towards the true GGN's, by conjugate gradients with EKFAC as the preconditioner.

It stops by steps and not by residual: the scores' order settles long before the residual is small.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gradserve_curvature._estimators.products import Products
from gradserve_curvature._kronecker.ekfac import EKFAC

VECTORS_FOR_EACH_QUERY = 6  # the solution, the residual, the direction, its image, and two while a product is made


def refine(
    gradients: Callable[[], Tensor], products: Products, ekfac: EKFAC, steps: int, name: str
) -> tuple[Tensor, Tensor]:
    """The solution for each row after so many steps, and before the last. `name` tells these queries from others."""
    name, journal = f"refining {name}", products.journal
    saved = journal.recall(name)
    if saved is None:
        # A confident query's gradient is nearly zero, and its square would be.
        residual = gradients()
        scale = residual.abs().amax(1, keepdim=True).clamp_(min=torch.finfo(residual.dtype).tiny)
        saved = 0, scale, residual.div_(scale), *map(torch.zeros_like, (residual, residual, scale, scale))
    done, scale, residual, solution, direction, last_size, length = saved
    spare = torch.empty_like(residual)
    for step in range(done, steps):
        preconditioned = ekfac.transform_(spare.copy_(residual), torch.reciprocal)
        size = _dot(residual, preconditioned)
        direction.mul_(_ratio(size, last_size)).add_(preconditioned)
        image = products(direction, out=spare)
        length, last_size = _ratio(size, _dot(direction, image)), size
        solution.addcmul_(direction, length)
        residual.addcmul_(image, length, value=-1)
        journal.offer(name, partial(tuple, (step + 1, scale, residual, solution, direction, last_size, length)))
    return solution.mul_(scale), torch.addcmul(solution, direction, length * scale, value=-1, out=spare)


def ranking_change(scores: Tensor, before: Tensor) -> float:
    """1 − Spearman's correlation, for the query whose order of samples changed most."""
    ranks = [part.argsort(dim=1, stable=True).argsort(dim=1).double() for part in (scores, before)]
    count = scores.shape[1]
    return float((6 * (ranks[0] - ranks[1]).square().sum(1) / max(1, count**3 - count)).max())


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([a @ b for a, b in zip(first, second, strict=True)])[:, None]


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    """0 for a row that has converged exactly, or has just begun."""
    return (above / below).where(below > 0, 0)
