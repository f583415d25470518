"""The loss along a line or over a plane of weights."""

import math

from torch import Tensor, nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.kinds.landscape import LandscapeRequest
from gradserve_common.protocol.plots import MAX_SURFACE_POINTS, Panel, Surface, thinned
from gradserve_common.wire.trees import Tree
from gradserve_curvature import DataLoss, LandscapeResult, Resources, landscape
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.checkpoints.weights import read_weights
from gradserve_worker.sandbox.loading.losses import load_loss_in_full_precision
from gradserve_worker.sandbox.loading.vectors import read_vector
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.attribution import over_samples

_ALWAYS = ("losses", "coordinates", "eigenvalues", "path_coordinates", "path_losses", "explained")


def run(job: Job[LandscapeRequest]) -> Outcome:
    request = job.request

    def compute(loss: DataLoss, resources: Resources) -> Outcome:
        path = _path(job, loss.model)
        directions = None if path else _directions(job, loss)
        grid = request.model_dump(include={"axes", "span", "points"})
        found = landscape(loss, directions, path=path, resources=resources, **grid)
        tensors = {name: getattr(found, name) for name in _ALWAYS} | {"metrics": found.metrics or None}
        if request.return_directions and isinstance(request.directions, str):
            tensors |= {"directions": found.directions, "origin": found.origin if path else None}
        finite = found.losses[found.losses.isfinite()]
        values = {"min_loss": float(finite.min()), "max_loss": float(finite.max()), "parameters": list(found.origin)}
        return Outcome(values, {name: tree for name, tree in tensors.items() if tree is not None}, _panels(found))

    return over_samples(job, load_loss_in_full_precision(job), compute)


def _directions(job: Job[LandscapeRequest], loss: DataLoss) -> Tree:
    given = job.request.directions
    if isinstance(given, str):
        return given
    files = given if isinstance(given, list) else [given]
    vectors = [read_vector(job, file, "direction", loss.parameters) for file in files]
    return vectors[0] if len(vectors) == 1 else vectors


def _path(job: Job[LandscapeRequest], model: nn.Module) -> list[dict[str, Tensor]] | None:
    path = []
    for number, checkpoint in enumerate(job.request.path or ()):
        try:
            path.append(read_weights(job, model, checkpoint, job.request.path_key, "path_key"))
        except JobFailure as failure:
            place = f"Checkpoint {number} of the path" + (f" ({checkpoint.name})" if checkpoint.name else "")
            details = failure.details | {"checkpoint": number}
            raise JobFailure(failure.code, f"{place}: {failure.message}", failure.hint, **details) from None
    return path or None


def _panels(found: LandscapeResult) -> list[Panel]:
    names, steps = _axis_names(found), found.coordinates.tolist()
    if found.losses.ndim == 1:
        series = panels.series_of(zip(steps, found.losses.tolist(), strict=True))
        if found.path_coordinates is not None and found.path_losses is not None and len(found.path_losses) > 2:
            stops = zip(found.path_coordinates[:, 0].tolist(), found.path_losses.tolist(), strict=True)
            series += panels.series_of(stops, label="the checkpoints themselves")
        return panels.panel_of(series, title="The loss along a line", x_label=names[0], y_label="loss")
    shown = list(thinned(range(len(steps)), MAX_SURFACE_POINTS))
    heights = [[z if math.isfinite(z) else None for z in row] for row in found.losses[shown][:, shown].tolist()]
    surface = Surface(label="loss", at=[steps[step] for step in shown], heights=heights)
    marks = [(0.0, 0.0)] if found.path_coordinates is None else found.path_coordinates.tolist()
    title = "The loss around the model" if found.path_coordinates is None else "The loss under the training path"
    return panels.panel_of(panels.series_of(marks), title=title, x_label=names[0], y_label=names[1], surface=surface)


def _axis_names(found: LandscapeResult) -> list[str]:
    if found.eigenvalues is not None:
        return [f"eigenvector {rank}, of eigenvalue {value:.4g}" for rank, value in enumerate(found.eigenvalues, 1)]
    if found.explained is None or found.path_losses is None:
        return ["first direction", "second direction"] if found.losses.ndim > 1 else ["direction"]
    if len(found.path_losses) == 2:
        return ["from the first checkpoint, at −1, to the second, at 1"]
    return [f"component {rank}, with {share:.1%} of the variance" for rank, share in enumerate(found.explained, 1)]
