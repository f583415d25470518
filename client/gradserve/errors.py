"""Everything that the SDK raises. Each has a `code`.

GradserveError
├── RequestError    the service refused, or the SDK would not send it
├── Unreachable     the service did not answer
└── JobError        the job was accepted, and has no result
    ├── InvalidModel, InvalidData, ModelError
    ├── Crashed, OutOfMemory, JobTimeout, BackwardRecursion, FreedStorage, SandboxViolation
    ├── NotConverged, NotInvertible, NonFinite, NotDifferentiable
    ├── StorageFull, DeviceError, WorkerLost, InternalError
    └── Canceled
"""

from typing import Any


class GradserveError(Exception):
    code = "error"

    def __init__(self, message: str, *, code: str | None = None, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.details = details or {}


class RequestError(GradserveError):
    """`status` is the refusal's HTTP status, or None if nothing was sent."""

    code = "invalid_request"

    def __init__(self, message: str, *, status: int | None = None, **fields: Any) -> None:
        super().__init__(message, **fields)
        self.status = status


class Unreachable(GradserveError):
    code = "unreachable"


class JobError(GradserveError):
    """`where` is the innermost frame of your own code. `retryable` means that sending the job again may work."""

    def __init__(
        self,
        message: str,
        *,
        job_id: str | None = None,
        hint: str | None = None,
        retryable: bool = False,
        where: dict[str, Any] | None = None,
        traceback: str | None = None,
        **fields: Any,
    ) -> None:
        super().__init__(message, **fields)
        self.job_id, self.hint, self.retryable, self.where, self.traceback = job_id, hint, retryable, where, traceback

    def __str__(self) -> str:
        lines = [self.message]
        if self.where:
            lines.append(f"  {self.where['file']}:{self.where['line']}: {self.where.get('code') or ''}")
        if self.hint:
            lines.append(f"Hint: {self.hint}")
        return "\n".join(lines)


class InvalidModel(JobError):
    code = "invalid_model"


class InvalidData(JobError):
    code = "invalid_data"


class ModelError(JobError):
    code = "model_error"


class Crashed(JobError):
    code = "crashed"


class OutOfMemory(JobError):
    code = "out_of_memory"


class JobTimeout(JobError):
    code = "timeout"


class BackwardRecursion(JobError):
    code = "backward_recursion"


class FreedStorage(JobError):
    code = "freed_storage"


class NotConverged(JobError):
    code = "not_converged"


class NotInvertible(JobError):
    code = "not_invertible"


class NonFinite(JobError):
    code = "non_finite"


class NotDifferentiable(JobError):
    code = "not_differentiable"


class SandboxViolation(JobError):
    code = "sandbox_violation"


class StorageFull(JobError):
    code = "storage_full"


class DeviceError(JobError):
    code = "device_error"


class WorkerLost(JobError):
    code = "worker_lost"


class InternalError(JobError):
    code = "internal"


class Canceled(JobError):
    code = "canceled"


_BY_CODE = {kind.code: kind for kind in JobError.__subclasses__()}


def job_error(job_id: str, fields: dict[str, Any]) -> JobError:
    """The exception for a record's `error`. A code that we do not know gives a plain `JobError`."""
    return _BY_CODE.get(fields["code"], JobError)(job_id=job_id, **fields)
