"""The loss on a grid of weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from gradserve_curvature._errors import ModelError, NonFiniteError, warn
from gradserve_curvature._estimators.products import check_count
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._landscape.losses import Point, losses_at
from gradserve_curvature._landscape.paths import path_through, with_all_that_moves
from gradserve_curvature._landscape.planes import (
    Plane,
    Weights,
    given_directions,
    random_directions,
    sharpest_directions,
    through_model,
)
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._tensors.trees import Tree


@dataclass(frozen=True)
class LandscapeResult:
    """What `landscape` gives.

    Examples:
        >>> result = landscape(DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse"), points=3)
        >>> result.coordinates.tolist(), result.directions["weight"].shape
        ([-1.0, 0.0, 1.0], torch.Size([2, 2, 3]))
    """

    losses: Tensor
    """Float64, with an axis for each direction. `losses[i, j]` is at origin + cᵢ·direction₀ + cⱼ·direction₁."""
    coordinates: Tensor
    """c, from −span to span."""
    origin: Mapping[str, Tensor]
    directions: Mapping[str, Tensor]
    """Stacked on a new first axis."""
    metrics: dict[str, Tensor]
    """An objective's, each shaped as `losses`."""
    eigenvalues: Tensor | None = None
    path_coordinates: Tensor | None = None
    """(checkpoints, axes): where each checkpoint's projection lies."""
    path_losses: Tensor | None = None
    """Of the checkpoints themselves, which lie off the plane."""
    explained: Tensor | None = None
    """Each axis's share of the checkpoints' variance."""


def landscape(
    of: DataLoss,
    directions: Tree = None,
    *,
    path: Sequence[Mapping[str, Tensor]] | None = None,
    axes: int | None = None,
    span: float = 1.0,
    points: int = 21,
    resources: Resources | None = None,
) -> LandscapeResult:
    """The loss along a line or over a plane, from one pass over the data. The model is left as it was.

    Args:
        of: The loss over the data.
        directions: "random", the default, in which each filter has the norm of the model's own; "eigen", the Hessian's
            top eigenvectors; or one or two vectors, which are used as given.
        path: In place of `directions`, state dicts in order. Two lie at −1 and 1 on the line between them. More are
            projected on their principal plane.
        axes: 1 for a line, or 2 for a plane, unless the vectors or the path decide it.
        span: How far to go each way, in directions.
        points: On each axis.
        resources: The memory to plan for, and who is told of progress.

    Examples:
        >>> loss = DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse")
        >>> landscape(loss, points=5).losses.shape, landscape(loss, "eigen", axes=1).losses.shape
        (torch.Size([5, 5]), torch.Size([21]))
    """
    _check_options(of, directions, path, axes, span, points)
    of, resources, eigenvalues = of.replace(loss_params=False), resources or Resources(), None
    is_whole_model = of.arguments["params"] is None
    if path is not None and is_whole_model:
        of, path = with_all_that_moves(of, path)
    route = None if path is None else path_through(of, path, axes, with_buffers=is_whole_model)
    if route is not None:
        plane = route.plane
    elif directions is not None and not isinstance(directions, str):
        plane = through_model(of, given_directions(of, directions))
        if axes not in (None, plane.axes):
            raise ModelError(f"axes is {axes}, and there are {plane.axes} directions.", "Leave axes out.")
    elif directions == "eigen":
        vectors, eigenvalues = sharpest_directions(of, axes or 2, resources)
        plane = through_model(of, {name: vectors[name].to(x.device) for name, x in of.parameters.items()})
    else:
        plane = through_model(of, random_directions(of, axes or 2))

    steps = [span * (2 * step - (points - 1)) / (points - 1) for step in range(points)]  # the middle is exactly 0
    grid: list[Point] = [partial(_on_plane, plane, point) for point in product(steps, repeat=plane.axes)]
    stops = [partial(_at_checkpoint, *pair) for pair in zip(path or (), route.buffers if route else (), strict=True)]
    losses, metrics = losses_at(of, [*grid, *stops], resources)
    shape, count = (points,) * plane.axes, len(grid)
    _check_finite(losses[:count])
    return LandscapeResult(
        losses=losses[:count].view(shape),
        coordinates=losses.new_tensor(steps),
        origin=plane.origin,
        directions=plane.directions,
        metrics={name: values[:count].view(shape) for name, values in metrics.items()},
        eigenvalues=eigenvalues,
        path_coordinates=None if route is None else route.coordinates,
        path_losses=None if route is None else losses[count:],
        explained=None if route is None else route.explained,
    )


def _on_plane(plane: Plane, point: Sequence[float], into: Weights) -> Weights:
    for name, weights in into.items():
        moved = plane.origin[name]
        for step, direction in zip(point, plane.directions[name], strict=True):
            moved = torch.add(moved, direction, alpha=step)
        weights.copy_(moved if weights.is_complex() else moved.real)
    return plane.buffers_at(point)


def _at_checkpoint(checkpoint: Weights, buffers: Weights, into: Weights) -> Weights:
    for name, weights in into.items():
        weights.copy_(checkpoint[name])
    return buffers


def _check_finite(losses: Tensor) -> None:
    faulty = int((~losses.isfinite()).sum())
    if faulty == len(losses):
        hint = "Lower span. If the model's own loss is not finite, a gradient's error says where that arises."
        raise NonFiniteError("The loss is NaN or infinite at every point of the landscape.", hint)
    if faulty:
        warn("left_out", f"The loss is NaN or infinite at {faulty} of the {len(losses)} points. Lower span for none.")


def _check_options(of: DataLoss, directions: Tree, path: object, axes: int | None, span: float, points: int) -> None:
    check_count("points", points, least=2)
    if of.wrt != "params":
        raise ModelError(f"A landscape is over the parameters, but wrt is {of.wrt!r}.", "Use wrt='params'.")
    if isinstance(directions, str) and directions not in ("random", "eigen"):
        raise ModelError(f"directions is {directions!r}.", "Give 'random', 'eigen', or one or two vectors.")
    if directions is not None and path is not None:
        raise ModelError("A path decides its own directions.", "Give directions or path, not both.")
    if axes not in (None, 1, 2):
        raise ModelError(f"axes is {axes!r}.", "Give 1 for a line, or 2 for a plane.", option="axes")
    if not (isinstance(span, int | float) and 0 < span < math.inf):
        raise ModelError(f"span is {span!r}.", "Give a number above 0.", option="span")
