"""What the kinds that pass once over the data report, as they run and when they end."""

from collections.abc import Callable

from gradserve_common.protocol.requests import Request
from gradserve_curvature import Derivative
from gradserve_worker.sandbox.job import Job, Outcome


def batch_progress(job: Job[Request]) -> Callable[[int], None]:
    return lambda done: job.host.progress(done, len(job.request.data), "batches")


def outcome_of(result: Derivative, name: str) -> Outcome:
    """The derivative by the parameters goes under `name`, and that by the input under `input_` and `name`."""
    values = {"loss": result.loss, "loss_weight": result.loss_weight, "parameters": list(result.params)}
    tensors = {name: result.params or None, f"input_{name}": result.input, "buffers": result.buffers}
    return Outcome(values, {key: tree for key, tree in tensors.items() if tree is not None})
