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

import traceback as tracebacks
from collections.abc import Mapping
from typing import Any

from gradserve_common.protocol.codes import CODES
from gradserve_common.protocol.text import plain

_UNSHOWN_PACKAGES = ("gradserve", "gradserve_common", "IPython", "asyncio", "contextlib", "torch")


class GradserveError(Exception):
    """The root of everything that the SDK raises.

    Args:
        message: What happened.
        code: What kind of thing it is, such as `invalid_data`. By default, that of the class.
        details: The figures in the message, as plain values.

    Example:
        ```python
        try:
            client.grad(model, batch, loss="mse")
        except gradserve.GradserveError as error:
            print(error.code, error.details)
        ```
    """

    code = "error"

    def __init__(self, message: str, *, code: str | None = None, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.details = details or {}

    def __str__(self) -> str:
        return plain(super().__str__())

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the caller's own frames, then the error."""
        frames = (
            (frame, line)
            for frame, line in tracebacks.walk_tb(self.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _UNSHOWN_PACKAGES
        )
        calls = [plain(call.rstrip()) for call in tracebacks.StackSummary.extract(frames).format()]
        cause = [plain(f"Cause: {self.__cause__!r}")] if self.__cause__ else []
        notes = [plain(str(note)) for note in getattr(self, "__notes__", ())]
        return [*calls, f"\x1b[1;31m{type(self).__name__}\x1b[0m: {self}", *cause, *notes]


class RequestError(GradserveError):
    """The service refused a request, or the SDK would not send it.

    Args:
        message: What is wrong with it.
        status: The refusal's HTTP status, or None if nothing was sent.
        **fields: `code` and `details`.

    Example:
        ```python
        try:
            client.grad(model, batch, loss="mse")
        except gradserve.RequestError as error:
            print(error.status, error.code)
        ```
    """

    code = "invalid_request"

    def __init__(self, message: str, *, status: int | None = None, **fields: Any) -> None:
        super().__init__(message, **fields)
        self.status = status


class Unreachable(GradserveError):
    """The service did not answer."""

    code = "unreachable"


class JobError(GradserveError):
    """The job was accepted, and has no result.

    Args:
        message: What happened.
        job_id: The job's id.
        hint: What to do.
        retryable: Whether sending the job again may work.
        where: The innermost frame of your own code: its `file`, `line`, `function` and `code`.
        traceback: From the worker.
        **fields: `code` and `details`.

    Example:
        ```python
        try:
            client.grad(model, batch, loss="mse")
        except gradserve.JobError as error:
            print(error.where, error.hint)
        ```
    """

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

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.code = next((code for code, row in CODES.items() if row.exception == cls.__name__), cls.code)

    def __str__(self) -> str:
        return described(self.message, self.where, self.hint)


class InvalidModel(JobError):
    """The model, its code or its weights cannot be used."""


class InvalidData(JobError):
    """A batch or a vector does not fit the model or the loss."""


class ModelError(JobError):
    """Your code raised, or tripped an assert on the device."""


class Crashed(JobError):
    """The job died of a signal, or exited with no result."""


class OutOfMemory(JobError):
    """The job passed its limit, on the host or on the device."""


class JobTimeout(JobError):
    """The job passed its time limit. `where` is the line that it was on."""


class BackwardRecursion(JobError):
    """A hook or a `backward` re-enters itself."""


class FreedStorage(JobError):
    """A tensor was used after its storage was freed."""


class NotConverged(JobError):
    """A solver did not reach its tolerance."""


class NotInvertible(JobError):
    """An input that was rebuilt from its output has drifted."""


class NonFinite(JobError):
    """A NaN or an infinity arose."""


class NotDifferentiable(JobError):
    """The derivative that was asked for does not exist, or autograd cannot reach it."""


class SandboxViolation(JobError):
    """The code tried the network, a process or a file that is not its own."""


class StorageFull(JobError):
    """There is no room for the result."""


class DeviceError(JobError):
    """The device failed, in each attempt."""


class WorkerLost(JobError):
    """The worker was lost, in each attempt."""


class InternalError(JobError):
    """The service failed, in each attempt."""


class Canceled(JobError):
    """The job was canceled."""

    code = "canceled"


_BY_CODE = {kind.code: kind for kind in JobError.__subclasses__()}


def described(message: object, where: object, hint: object) -> str:
    """What happened, where, and what to do: of a job's error, or of a finding."""
    lines = [str(message)]
    if where and isinstance(where, Mapping):
        lines.append(f"  {where.get('file')}:{where.get('line')}: {where.get('code') or ''}")
    if hint:
        lines.append(f"Hint: {hint}")
    return plain("\n".join(lines))


def job_error(job_id: str, fields: dict[str, Any]) -> JobError:
    """The exception for a record's `error`. A code that we do not know gives a plain `JobError`."""
    return _BY_CODE.get(fields["code"], JobError)(job_id=job_id, **fields)
