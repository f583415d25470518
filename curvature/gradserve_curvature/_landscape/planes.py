"""The line or the plane that a landscape lies on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradserve_curvature._errors import ConvergenceError, DataError, NonFiniteError, listed
from gradserve_curvature._estimators.eigen import eigen
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._matrices.hessian import Hessian
from gradserve_curvature._matrices.together import lead_and_tell
from gradserve_curvature._tensors.flat import flat_dtype
from gradserve_curvature._tensors.parameters import split_vector
from gradserve_curvature._tensors.trees import Tree

Weights = Mapping[str, Tensor]
_STREAM = 0x9E3779B97F4A7C15  # not the stream of torch.manual_seed(seed), which may well have drawn the weights


@dataclass(frozen=True)
class Plane:
    """At the coordinates c, the chosen parameters are origin + Σ cᵢ·directionᵢ."""

    origin: Weights
    directions: Weights  # stacked on axis 0
    buffers_at: Callable[[Sequence[float]], Weights] = field(default=lambda _: {})

    @property
    def axes(self) -> int:
        return len(next(iter(self.directions.values())))


def through_model(of: DataLoss, directions: Weights) -> Plane:
    return Plane({name: parameter.detach() for name, parameter in of.parameters.items()}, directions)


def random_directions(of: DataLoss, axes: int) -> dict[str, Tensor]:
    """Each filter has the norm of the model's own. Biases and norms' scales stay, unless nothing else is chosen.

    Li, Xu, Taylor, Studer and Goldstein (2018), "Visualizing the loss landscape of neural nets".
    """
    generator = torch.Generator().manual_seed((of.seed + _STREAM) % 2**64)
    has_filters = any(parameter.ndim > 1 for parameter in of.parameters.values())

    def direction(weight: Tensor) -> Tensor:
        if not weight.numel() or (has_filters and weight.ndim < 2):
            return torch.zeros_like(weight)
        filters = weight.reshape(len(weight) if has_filters else 1, -1)
        noise = torch.randn(filters.shape, generator=generator, device="cpu").to(filters)
        scales: Tensor = filters.norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)
        return (noise * scales).view(weight.shape)

    weights = {name: parameter.detach().to(flat_dtype([parameter])) for name, parameter in of.parameters.items()}
    drawn = [{name: direction(weight) for name, weight in weights.items()} for _ in range(axes)]
    return {name: torch.stack([vector.pop(name) for vector in drawn]) for name in weights}


def sharpest_directions(of: DataLoss, axes: int, resources: Resources) -> tuple[Weights, Tensor]:
    """The Hessian's top eigenvectors, of length 1, and their eigenvalues."""

    def compute() -> tuple[Weights, Tensor]:
        matrix = Hessian(of, memory_budget=resources.budget(of))

        def top() -> tuple[Weights, Tensor]:
            def progress(done: int, most: int) -> None:
                resources.report("products", done, most)

            found = eigen(matrix, axes, seed=of.seed, progress=progress, journal=resources.division.journal)
            assert found.eigenvectors is not None
            return found.eigenvectors, found.eigenvalues

        return lead_and_tell(matrix, resources.division.group, top)

    try:
        return resources.division.journal.once("directions", compute)
    except ConvergenceError as error:
        hint = "Run eigen with a higher tol or max_products, and give its eigenvectors as directions."
        raise ConvergenceError(error.message, hint, **error.details) from None


def given_directions(of: DataLoss, given: Tree) -> dict[str, Tensor]:
    """From one vector in any form, a stack of them, or a list of vectors."""
    stacks = []
    for vector in given if _lists_vectors(given, of.parameters) else [given]:
        try:
            parts, stack = split_vector(vector, of.parameters, flat_dtype(of.parameters.values()))
        except DataError as error:
            raise DataError(f"In directions: {error.message}", error.hint, **error.details) from None
        stacks.append([part[None] if stack is None else part for part in parts])
    if (count := sum(len(parts[0]) for parts in stacks)) not in (1, 2):
        raise DataError(
            f"There are {count} directions.",
            "Give one for a line, or two for a plane, as eigen does with k=2.",
            count=count,
        )
    directions = {name: torch.cat(column) for name, *column in zip(of.parameters, *stacks, strict=True)}
    if faulty := [name for name, part in directions.items() if not part.isfinite().all()]:
        raise NonFiniteError(f"The directions are NaN or infinite in {listed(faulty)}.", "Look at how they were made.")
    return directions


def _lists_vectors(given: Tree, parameters: Weights) -> bool:
    """A list may also be one vector, with a tensor for each parameter."""
    if not isinstance(given, list | tuple):
        return False
    size = sum(parameter.numel() for parameter in parameters.values())
    return all(not isinstance(item, Tensor) or (item.ndim <= 2 and item.shape[-1:] == (size,)) for item in given)
