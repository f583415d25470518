"""What the kinds that pass over the data share: progress and the layers' reports, then the outcome."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn

from gradserve_common.protocol.requests import Request
from gradserve_common.wire.trees import Tree
from gradserve_curvature import Derivative, Pieces
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.layer_reports import LayerReports
from gradserve_worker.sandbox.loading.batches import Batches, over_batches
from gradserve_worker.sandbox.splitting import in_pieces

Progress = Callable[[int], None]


def differentiate(
    job: Job[Request],
    loss: dict[str, Any],
    name: str,
    compute: Callable[[Batches, Progress], Derivative],
    on_piece: Callable[[Tree], None] | None = None,
) -> Outcome:
    """The derivative by the parameters goes under `name`, and that by the input under `input_` and `name`.

    A job that is split gains `pieces` in `loss`, and `on_piece` is given the model's output for each piece.
    """
    through: nn.Module | None = loss.get("through")
    reports = LayerReports(loss["model"], through)

    batches_done = 0
    if job.pieces > 1:  # a layer's report is of its last call only
        loss["pieces"] = Pieces(job.pieces, lambda: reports.after_batch(batches_done), on_piece)

    def progress(done: int) -> None:
        nonlocal batches_done
        batches_done = done
        reports.after_batch(done)
        job.host.progress(done, len(job.request.data), "batches")

    with in_pieces(job, loss["model"]) if job.pieces > 1 else nullcontext(), reports.naming_errors():
        result = over_batches(job, lambda batches: compute(batches, progress))
    values = {"loss": result.loss, "loss_weight": result.loss_weight, "parameters": list(result.params)}
    tensors = {name: result.params or None, f"input_{name}": result.input, "buffers": result.buffers}
    return Outcome(values | {"reports": reports.worst}, {key: it for key, it in tensors.items() if it is not None})
