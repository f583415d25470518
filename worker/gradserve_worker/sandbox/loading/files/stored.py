"""An earlier job's result as a file of tensors."""

from dataclasses import dataclass
from typing import Any, cast

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.files import Shards, Tensors
from gradserve_common.protocol.registry import KINDS
from gradserve_common.protocol.tensorfile import TensorFileError
from gradserve_common.wire import tensors
from gradserve_common.wire.trees import Tree
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.files.mapped import map_file


@dataclass(frozen=True)
class StoredResult:
    job_id: str
    kind: str
    tensors: dict[str, Tree]  # those of its `Outcome`, with any plain values among them

    def refusal(self, what: str, fault: str, hint: str) -> JobFailure:
        """`what` is the place that it was given for, such as "the vector"."""
        message = f"{what[:1].upper()}{what[1:]} is the result of the {self.kind} job {self.job_id}, {fault}."
        return JobFailure("invalid_data", message, hint, file=what, job=self.job_id, kind=self.kind)


def tensors_in_result(job: Job[Any], file: Tensors, what: str, *, as_batch: bool = False) -> Tree:
    """What a result stands for in a field of tensors. They may be written to, and the file stays as it is."""
    result = map_result(job, str(file.job), what, read_only=False)
    key = file.key if file.key is not None or as_batch else _usual_key(result, isinstance(file, Shards))
    if key in result.tensors:
        return result.tensors[key]
    if file.key is not None:
        fault = f"which has no {file.key!r}"
    elif as_batch:
        fault = "which cannot stand for this job's batches"
    elif isinstance(file, Shards):
        fault = "which has nothing shaped like the parameters"
    else:
        fault = "and does not say which of its tensors"
    hint = "Send the tensors themselves."
    if result.tensors:
        hint = (
            f"It has {', '.join(result.tensors)}. Name one, as ID:NAME or over HTTP with `key`, "
            "or send the tensors themselves."
        )
    raise result.refusal(what, fault, hint)


def _usual_key(result: StoredResult, is_parameter_shaped: bool) -> str | None:
    if is_parameter_shaped:
        return KINDS[result.kind].as_vector if result.kind in KINDS else None
    return next(iter(result.tensors)) if len(result.tensors) == 1 else None


def map_result(job: Job[Any], job_id: str, what: str, *, read_only: bool) -> StoredResult:
    stream, kind = job.host.open_result(job_id)
    with stream:
        content = map_file(stream, read_only=read_only)
    try:
        return StoredResult(job_id, kind, tensors.decode(cast(bytearray, content)))
    except TensorFileError as error:
        message = f"The result of job {job_id}, given as {what}, cannot be read: {error}."
        raise JobFailure("invalid_data", message, "Run that job again, and name the new one.", job=job_id) from None
