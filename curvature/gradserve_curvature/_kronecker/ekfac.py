"""EKFAC as an operator. Any function of it costs two changes of basis."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_curvature._errors import ModelError
from gradserve_curvature._estimators.products import check_count
from gradserve_curvature._kronecker import fitting
from gradserve_curvature._kronecker.factors import Factors, Residents
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.own import LossFunction
from gradserve_curvature._matrices.base import as_data_loss
from gradserve_curvature._tensors.flat import columns_by_name, flat_dtype, rows_at_once
from gradserve_curvature._tensors.parameters import split_flat, split_vector
from gradserve_curvature._tensors.trees import Tree

# In mean eigenvalues. Refinement solves with the true GGN, whose small eigenvalues mislead unless damped far more.
PLAIN_DAMPING, REFINED_DAMPING = 0.1, 4.0


class EKFAC:
    """An approximation of GGN + damping·I, with a block for each layer: (V ⊗ U)·diag(Λ + damping)·(V ⊗ U)ᵀ.

    Unlike `GGN`, it keeps the weights that it was fitted to, and does not follow a model that goes on training.

    Args:
        model: The model, or a ready `DataLoss` in place of `model`, `data` and `loss`.
        data: One batch, or an iterable of batches that can be read twice.
        loss: A name such as "cross_entropy", one of torch's losses, or your own `loss(output, target)`.
        damping: What is added to the diagonal. By default a tenth of the mean eigenvalue.
        factors: From `factors`, for the same weights, parameters and loss. Else they are fitted now.
        max_samples: Fit on only so many.
        resources: The memory to plan for, and who is told of progress.
        **options: Any of `DataLoss`, such as `params`.

    Examples:
        >>> matrix = EKFAC(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> torch.allclose(matrix.solve(matrix @ torch.ones(8)), torch.ones(8), atol=1e-4)
        True
        >>> matrix.sample(5)["weight"].shape, matrix.logdet() > torch.tensor(0.1**8).log().item()
        (torch.Size([5, 2, 3]), True)
    """

    def __init__(
        self,
        model: nn.Module | DataLoss,
        data: Tree = None,
        loss: str | LossFunction | None = None,
        *,
        damping: float | None = None,
        factors: Factors | None = None,
        max_samples: int | None = None,
        resources: Resources | None = None,
        **options: Any,
    ) -> None:
        if damping is not None and not (isinstance(damping, int | float) and 0 < damping < math.inf):
            raise ModelError(f"damping is {damping!r}.", "Give a number above 0, or leave it out to have it chosen.")
        of, resources = as_data_loss(model, data, loss, options), resources or Resources()
        if factors is None:
            factors = fitting.factors(of, max_samples=max_samples, resources=resources)
        elif max_samples is not None:
            raise ModelError("max_samples applies to a fit, and factors are given.", "Leave one of them out.")
        else:
            factors.origin.require(of, "the factors")
        self.factors, self.parameters = factors, of.parameters
        self.damping = PLAIN_DAMPING * factors.mean_eigenvalue if damping is None else damping
        self.blocks = Residents(factors, of.parameters, resources.budget(of) // 2, resources.shelf)

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values())

    @property
    def dtype(self) -> torch.dtype:
        """Of flat vectors: at least float32."""
        return flat_dtype(self.parameters.values())

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    def __matmul__(self, vector: Tree) -> Tree:
        """The product, in the vector's own form: a mapping, a list in order or a flat tensor, or a stack of them."""
        return self._power(vector, 1)

    def solve(self, vector: Tree) -> Tree:
        """The inverse times the vector, in any form that `@` takes."""
        return self._power(vector, -1)

    def sample(self, count: int = 1, *, seed: int = 0) -> dict[str, Tensor]:
        """Draws from the normal distribution whose precision is this matrix, by name and stacked on axis 0."""
        check_count("count", count)
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(count, self.size, generator=generator, dtype=self.dtype, device="cpu").to(self.device)
        return self.unflatten(self.transform_(noise, torch.rsqrt))

    def logdet(self) -> float:
        """The logarithm of the determinant."""
        return sum(float((fitted.eigenvalues.double() + self.damping).log().sum()) for fitted in self.blocks)

    def flatten(self, vector: Tree) -> Tensor:
        """A copy with shape (size,), or (k, size) for a stack of k."""
        parts, stack = split_vector(vector, self.parameters, self.dtype)
        return torch.cat([part.reshape(-1) if stack is None else part.reshape(stack, -1) for part in parts], -1)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """The last axis, cut up by parameter name."""
        return dict(zip(self.parameters, split_flat(flat, self.parameters, any_axes=True), strict=True))

    def apply(self, rows: Tensor) -> Tensor:
        """The product with each row, so that the estimators take this matrix too."""
        product: Tensor = self @ rows
        return product

    def transform_(self, rows: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Overwrite each of the (k, size) rows with f(matrix) times it, where `function` is f of the eigenvalues."""
        columns = columns_by_name(rows, self.parameters)
        for fitted in self.blocks:
            block, factor = fitted.block, function(fitted.eigenvalues + self.damping)
            for some in rows_at_once(len(rows), factor.numel()):
                matrices = block.joined({name: columns[name][some] for name in block.names}).to(factor)
                for name, changed in block.split(fitted.basis.out_of(fitted.basis.into(matrices) * factor)).items():
                    columns[name][some] = changed
        return rows

    def _power(self, vector: Tree, exponent: int) -> Tree:
        flat = self.flatten(vector)
        self.transform_(flat.view(-1, self.size), lambda eigenvalues: eigenvalues**exponent)
        if isinstance(vector, Tensor):
            return flat
        return self.unflatten(flat) if isinstance(vector, Mapping) else list(self.unflatten(flat).values())
