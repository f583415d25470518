"""A job that ran out of memory comes again, to be run in pieces if that cannot change its answer."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from gradserve_common.protocol.errors import JobFailure, warn
from gradserve_common.protocol.fields import MatrixRequest, Request
from gradserve_common.protocol.kinds.hvp import HvpRequest
from gradserve_curvature import UnsplittableError, count_samples
from gradserve_layers import DEQ
from gradserve_worker.memory import SINGLE_SAMPLES
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.batches import Batches

GROWTH = 4  # the supervisor tries 2 pieces, then 8, 32, …
FIRST_RERUN = 2  # in pieces


def refuse_pieces(job: Job[Request]) -> None:
    """For a kind that runs only on whole batches."""
    if job.pieces > 1:
        raise _unsplittable(f"jobs of the kind {job.request.kind} are not split")


def refuse_spent_pieces(job: Job[Request]) -> None:
    """The last try may have cut every batch to single samples already."""
    last_try = max(1, job.pieces // GROWTH)
    if last_try == FIRST_RERUN and isinstance(job.request, MatrixRequest) and not isinstance(job.request, HvpRequest):
        last_try = 1  # an estimator spends that try on whole batches, with no graph kept
    if all(count_samples(batch) <= last_try for batch in Batches(job)):
        raise _unsplittable(SINGLE_SAMPLES)


@contextmanager
def in_pieces(job: Job[Request], model: nn.Module) -> Iterator[None]:
    for name, module in model.named_modules():
        if isinstance(module, DEQ):
            layer = f"layer {name}" if name else "the model"
            raise _unsplittable(f"{layer} (DEQ) iterates until the worst sample of a batch has converged")
    try:
        yield
    except UnsplittableError as error:
        raise _unsplittable(error.reason) from None
    warn(
        "ran_again",
        f"The job ran out of memory, so each batch was split into up to {job.pieces} pieces. The answer is that of "
        "the whole batches, up to rounding. Smaller batches, or a higher limit, save the time of the failed tries.",
    )


def _unsplittable(reason: str) -> JobFailure:
    message = f"The job ran out of memory, and smaller pieces are no cure: {reason}."
    return JobFailure("out_of_memory", message, "Send smaller batches, or raise the limit.", unsplittable=reason)
