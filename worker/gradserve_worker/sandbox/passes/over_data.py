"""What the kinds that pass over the data share: progress and the layers' reports, then the outcome."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradserve_common.protocol.fields import Request
from gradserve_common.wire.trees import Tree
from gradserve_curvature import DataLoss, Derivative, Pieces
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import batches_of
from gradserve_worker.sandbox.passes.inputs import settled
from gradserve_worker.sandbox.passes.layer_reports import LayerReports
from gradserve_worker.sandbox.passes.pieces import in_pieces

T = TypeVar("T")
Progress = Callable[[int], None]


def over_data(
    job: Job[Request],
    loss: DataLoss,
    compute: Callable[[DataLoss, Progress], T],
    on_piece: Callable[[Tree], None] | None = None,
    reports: LayerReports | None = None,
) -> tuple[T, dict[str, Any]]:
    """What `compute` gives, and the layers' reports.

    `compute` gets the loss as this run is to read and cut its batches, and a function to call after each batch.
    `on_piece` is given the model's output for each piece.
    """
    reports = reports or LayerReports(loss.model, loss.arguments["through"])
    reports.carry_on(job.journal)
    loss = settled(loss, by_input=loss.wrt != "params")
    if job.pieces > 1:  # a layer's report is of its last call only
        loss = loss.replace(pieces=Pieces(job.pieces, lambda: reports.after_batch(reports.done), on_piece))
    with in_pieces(loss.model) if job.pieces > 1 else nullcontext(), reports.naming_errors():
        return compute(loss, reports.after_batch), reports.worst


def differentiate(
    job: Job[Request],
    loss: DataLoss,
    name: str,
    compute: Callable[[DataLoss, Progress], Derivative],
    on_piece: Callable[[Tree], None] | None = None,
) -> Outcome:
    """One pass. The derivative by the parameters goes under `name`, and that by the input under `input_` and `name`."""

    def with_progress(loss: DataLoss, after_batch: Progress) -> Derivative:
        def progress(done: int) -> None:
            after_batch(done)
            job.host.progress(done, len(batches_of(loss)), "batches")

        return compute(loss, progress)

    result, reports = over_data(job, loss, with_progress, on_piece)
    values: dict[str, Any] = {"loss": result.loss, "loss_weight": result.loss_weight, "parameters": list(result.params)}
    own = dict(loss.model.named_parameters())
    listed = {
        "loss_parameters": [key for key in result.params if key not in own],
        "unreached_parameters": list(result.unreached),
        "metrics": dict(result.metrics),
    }
    values |= {name: names for name, names in listed.items() if names}
    if result.vectors is not None:
        values["vectors"] = result.vectors
    if result.buffers:
        values["changed_buffers"] = changed_buffers(loss.model, result.buffers)
    tensors = {name: result.params or None, f"input_{name}": result.input, "buffers": result.buffers}
    tensors["losses"] = result.losses
    return Outcome(values | {"reports": reports}, {key: tree for key, tree in tensors.items() if tree is not None})


def changed_buffers(model: nn.Module, buffers: dict[str, Tensor]) -> list[str]:
    sent = dict(model.named_buffers())
    return [name for name, buffer in buffers.items() if not _is_same(buffer, sent.get(name))]


def _is_same(new: Tensor, old: Tensor | None) -> bool:
    if old is None or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    return bool(torch.isclose(new.to_dense(), old.to_dense(), rtol=0, atol=0, equal_nan=True).all())
