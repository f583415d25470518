"""The line between two checkpoints, and the principal plane of more."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradserve_curvature._errors import DataError, NonFiniteError
from gradserve_curvature._landscape.planes import Plane, Weights
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._tensors.flat import flat_dtype

_ENTRIES_AT_ONCE = 2**22
_REACH = 0.8  # of a path on each axis, so that a span of 1 has a margin around it


@dataclass(frozen=True)
class Path:
    plane: Plane
    coordinates: Tensor  # (checkpoints, axes)
    explained: Tensor  # each axis's share of the checkpoints' variance
    buffers: list[Weights]  # of each checkpoint


def with_all_that_moves(of: DataLoss, checkpoints: Sequence[Weights]) -> tuple[DataLoss, list[Weights]]:
    """A parameter that is frozen now may have trained earlier. Where a checkpoint lacks one, it has the model's."""
    frozen = {name: x.detach() for name, x in of.model.named_parameters() if name not in of.parameters}
    filled: list[Weights] = [{**frozen, **checkpoint} for checkpoint in checkpoints]
    moved = [name for name, x in frozen.items() if not all(torch.equal(at[name].to(x), x) for at in filled)]
    return of.replace(params=[glob.escape(name) for name in (*of.parameters, *moved)]), filled


def path_through(of: DataLoss, checkpoints: Sequence[Weights], axes: int | None, *, with_buffers: bool) -> Path:
    _check(of, checkpoints, axes)
    names = [name for name, _ in of.model.named_buffers()] if with_buffers else []
    names = [name for name in names if all(name in checkpoint for checkpoint in checkpoints)]
    buffers: list[Weights] = [{name: checkpoint[name] for name in names} for checkpoint in checkpoints]
    gram = torch.zeros(len(checkpoints), len(checkpoints), dtype=torch.float64, device="cpu")
    for name in of.parameters:
        for rows in _from_last(checkpoints, name):
            gram.addmm_(rows, rows.T)
    if not gram.isfinite().all():
        faulty = int((~gram.diagonal().isfinite()).nonzero()[0])
        raise NonFiniteError(
            f"Checkpoint {faulty} of the path, or its last, has NaN or infinite weights.", "Leave it out."
        )
    if not gram.any():
        raise DataError("The path's checkpoints all have the same chosen weights.", "Give checkpoints that differ.")
    return (
        _line(of, checkpoints, buffers) if len(checkpoints) == 2 else _principal(of, checkpoints, buffers, gram, axes)
    )


def _line(of: DataLoss, checkpoints: Sequence[Weights], buffers: list[Weights]) -> Path:
    """The first is at −1, and the second at 1."""
    mixtures = torch.tensor([[0.5, 0.0], [-0.5, 0.0]], dtype=torch.float64, device="cpu")

    def buffers_at(point: Sequence[float]) -> Weights:
        share = min(max((point[0] + 1) / 2, 0), 1)  # beyond the ends, a variance could turn negative
        return {name: _between(first, buffers[1][name], share) for name, first in buffers[0].items()}

    plane = Plane(*_mixed(of, checkpoints, mixtures), buffers_at)
    return Path(plane, mixtures.new_tensor([[-1.0], [1.0]]), mixtures.new_ones(1), buffers)


def _between(first: Tensor, second: Tensor, share: float) -> Tensor:
    if not first.is_floating_point():
        return second if share > 0.5 else first
    return first.where(first == second, first.lerp(second.to(first), share))  # a mask may hold infinities


def _principal(
    of: DataLoss, checkpoints: Sequence[Weights], buffers: list[Weights], gram: Tensor, axes: int | None
) -> Path:
    """It passes through the last checkpoint, whose buffers it has, and its origin is the middle of the path."""
    centring = torch.eye(len(gram), dtype=gram.dtype, device="cpu") - 1 / len(gram)
    variances, vectors = (part.flip(-1) for part in torch.linalg.eigh(centring @ gram @ centring))
    spanned = int((variances > 1e-12 * variances[0]).sum())
    count = min(axes or 2, spanned)  # checkpoints on one line have no second axis
    units = (centring @ vectors[:, :count] / variances[:count].sqrt()).T  # each a mixture of the checkpoints
    along = gram @ units.T
    signs = torch.where(along[0] > 0, -1.0, 1.0).to(along)  # so that training runs from left to right
    units, along = units * signs[:, None], along * signs
    middle, unit = (along.amax(0) + along.amin(0)) / 2, (along.amax(0) - along.amin(0)) / 2 / _REACH
    origin, directions = _mixed(of, checkpoints, torch.cat([(middle @ units)[None], unit[:, None] * units]))
    plane = Plane(origin, directions, lambda _: buffers[-1])
    return Path(plane, (along - middle) / unit, variances[:count] / variances.clamp(min=0).sum(), buffers)


def _mixed(of: DataLoss, checkpoints: Sequence[Weights], mixtures: Tensor) -> tuple[Weights, Weights]:
    """The origin and the directions. Each is a mixture of the checkpoints' differences from the last."""
    origin, directions = {}, {}
    for name, parameter in of.parameters.items():
        rows = torch.cat([mixtures @ part for part in _from_last(checkpoints, name)], 1)
        rows[0] += checkpoints[-1][name].detach().flatten().cpu()
        placed = rows.to(parameter.device, flat_dtype([parameter])).view(len(rows), *parameter.shape)
        origin[name], directions[name] = placed[0], placed[1:]
    return origin, directions


def _from_last(checkpoints: Sequence[Weights], name: str) -> Iterator[Tensor]:
    """Some columns at a time, with a row for each checkpoint, in float64."""
    width = max(1024, _ENTRIES_AT_ONCE // len(checkpoints))
    for parts in zip(*(checkpoint[name].detach().flatten().split(width) for checkpoint in checkpoints), strict=True):
        rows = torch.stack([part.cpu().double() for part in parts])
        yield rows - rows[-1]


def _check(of: DataLoss, checkpoints: Sequence[Weights], axes: int | None) -> None:
    if len(checkpoints) <= (axes or 1):
        problem = f"The path has {len(checkpoints)} checkpoints."
        raise DataError(problem, "Give two for the line between them, or three or more for their principal plane.")
    for name, parameter in of.parameters.items():
        if parameter.is_complex():
            raise DataError(f"The parameter {name} is complex, and a path is of real weights.", "Give directions.")
        for number, checkpoint in enumerate(checkpoints):
            if not isinstance(checkpoint.get(name), Tensor) or checkpoint[name].shape != parameter.shape:
                problem = f"Checkpoint {number} of the path has no {name!r} of shape {tuple(parameter.shape)}."
                raise DataError(problem, "Give the model's own state dicts.", checkpoint=number, key=name)
