"""A job that ran out of memory comes again, to be run in pieces if that cannot change its answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.fields import Request
from gradserve_curvature import UnsplittableError, count_samples
from gradserve_layers import DEQ
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.batches import Batches


def refuse_spent_pieces(job: Job[Request], failed_pieces: int) -> None:
    """The last try may have cut every batch to single samples already."""
    if job.request.result_as_data:
        raise _unsplittable("its data is a job's result, which has no batches to cut")
    largest = max(count_samples(batch) for batch in Batches(replace(job, share=None)))
    if largest <= failed_pieces:
        raise JobFailure("out_of_memory", "No batch can be cut further.", "Raise the limit.", largest_batch=largest)


@contextmanager
def in_pieces(model: nn.Module) -> Iterator[None]:
    for name, module in model.named_modules():
        if isinstance(module, DEQ):
            layer = f"layer {name}" if name else "the model"
            raise _unsplittable(f"{layer} (DEQ) iterates until the worst sample of a batch has converged")
    try:
        yield
    except UnsplittableError as error:
        raise _unsplittable(error.reason) from None


def _unsplittable(reason: str) -> JobFailure:
    message = f"The job ran out of memory, and smaller pieces are no cure: {reason}."
    return JobFailure("out_of_memory", message, "Send smaller batches, or raise the limit.", unsplittable=reason)
