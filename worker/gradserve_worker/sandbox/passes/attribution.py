"""What the kinds share that pass over the data in stages, within `Resources`."""

from collections.abc import Callable
from typing import Any

from gradserve_common.protocol.attribution import WithFactorsRequest
from gradserve_common.protocol.fields import Request
from gradserve_curvature import DataLoss, Factors, Resources
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import batches_of
from gradserve_worker.sandbox.loading.results import read_result
from gradserve_worker.sandbox.passes.over_data import Progress, over_data
from gradserve_worker.sandbox.passes.shelf import ScratchShelf

# Of the memory that the weights leave. The rest is for the batch in hand, and for one block's eigenvectors in float64.
SHARE_FOR_FACTORS_AND_QUERIES, SHARE_AFTER_RUNNING_OUT = 0.4, 0.15


def over_samples(job: Job[Request], loss: DataLoss, compute: Callable[[DataLoss, Resources], Outcome]) -> Outcome:
    """`compute` gets the loss as this run is to read its batches, and what it may use."""

    def with_resources(loss: DataLoss, after_batch: Progress) -> Outcome:
        loss = loss.replace(loss_params=False)
        outcome = compute(loss, resources_for(job, loss, after_batch))
        outcome.values.setdefault("parameters", list(loss.parameters))
        return outcome

    outcome, reports = over_data(job, loss, with_resources)
    outcome.values["reports"] = reports
    return outcome


def resources_for(job: Job[Request], loss: DataLoss, after_batch: Progress | None) -> Resources:
    def progress(stage: str, done: int, total: int) -> None:
        if after_batch is not None:
            after_batch(done % total)  # each stage counts from 0 again
        job.host.progress(done, total, stage)

    return Resources(_budget(job, loss), ScratchShelf(job.host.scratch), progress, job.division)


def with_columns(state: dict[str, Any], loss: DataLoss) -> dict[str, Any]:
    """A later job reads its tables in the order that these factors, or this index, were made with."""
    batches = batches_of(loss)
    columns = batches.tables.columns(batches.job)
    return state if columns is None else state | {"columns": columns}


def stored_factors(job: Job[WithFactorsRequest]) -> Factors | None:
    if job.request.factors is None:
        return None
    result = read_result(job, job.request.factors, "factors", ["factors", "index"])
    holder = result.tensors["index"] if result.kind == "index" else result.tensors
    return Factors.from_state_dict(holder["factors"])


def _budget(job: Job[Request], loss: DataLoss) -> int | None:
    if job.memory_bytes is None:
        return None
    left = max(0, job.memory_bytes - sum(weight.nbytes for weight in loss.model.parameters()))
    return int(left * (SHARE_FOR_FACTORS_AND_QUERIES if job.keep_graphs else SHARE_AFTER_RUNNING_OUT))
