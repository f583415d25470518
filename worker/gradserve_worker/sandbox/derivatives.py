"""What the kinds that pass over the data share: progress and the layers' reports, then the outcome."""

from collections.abc import Callable
from typing import Any

from torch import nn

from gradserve_common.protocol.requests import Request
from gradserve_curvature import Derivative
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.layer_reports import LayerReports
from gradserve_worker.sandbox.loading.batches import Batches, over_batches

Progress = Callable[[int], None]


def differentiate(
    job: Job[Request], loss: dict[str, Any], name: str, compute: Callable[[Batches, Progress], Derivative]
) -> Outcome:
    """The derivative by the parameters goes under `name`, and that by the input under `input_` and `name`."""
    through: nn.Module | None = loss.get("through")
    reports = LayerReports(loss["model"], through)

    def progress(done: int) -> None:
        reports.after_batch(done)
        job.host.progress(done, len(job.request.data), "batches")

    with reports.naming_errors():
        result = over_batches(job, lambda batches: compute(batches, progress))
    values = {"loss": result.loss, "loss_weight": result.loss_weight, "parameters": list(result.params)}
    tensors = {name: result.params or None, f"input_{name}": result.input, "buffers": result.buffers}
    return Outcome(values | {"reports": reports.worst}, {key: it for key, it in tensors.items() if it is not None})
