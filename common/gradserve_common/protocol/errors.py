"""The two ways to say no: a request is refused, or a job fails."""

import warnings
from typing import Any

from pydantic import BaseModel

REFUSAL_STATUS = {
    "invalid_request": 422,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "conflict": 409,
    "blob_missing": 409,
    "result_evicted": 410,
    "too_large": 413,
    "queue_full": 429,
    "internal": 500,
    "unavailable": 503,
    "storage_full": 507,
}

# Failures that are ours and not the job's, so that another attempt may work.
RETRIED = frozenset({"device_error", "worker_lost", "internal"})
RETRYABLE = RETRIED | {"storage_full", "blob_missing"}


class Problem(BaseModel):
    """A refusal, as RFC 9457 describes it."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
    details: dict[str, Any] = {}


class Refusal(Exception):
    """Raised wherever a request turns out to be one that we will not take."""

    def __init__(self, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.code, self.message, self.details = code, message, details


class Where(BaseModel):
    """The innermost frame of the user's own code."""

    file: str
    line: int
    function: str
    code: str | None = None


class ErrorInfo(BaseModel):
    """Why a job failed."""

    code: str
    message: str
    hint: str | None = None
    retryable: bool = False
    where: Where | None = None
    traceback: str | None = None
    details: dict[str, Any] = {}


class JobFailure(Exception):
    """Raised wherever a job turns out to have no answer, for a reason that we can name."""

    def __init__(self, code: str, message: str, hint: str, **details: Any) -> None:
        super().__init__(message)
        self.code, self.message, self.hint, self.details = code, message, hint, details

    def info(self) -> ErrorInfo:
        retryable = self.code in RETRYABLE
        return ErrorInfo(
            code=self.code, message=self.message, hint=self.hint, retryable=retryable, details=self.details
        )


class JobWarning(UserWarning):
    """Something to know about a job's answer. `code` says what kind of thing."""

    def __init__(self, message: str, code: str = "other") -> None:
        super().__init__(message)
        self.code = code


def warn(code: str, message: str) -> None:
    """From inside a job, for its record."""
    warnings.warn(JobWarning(message, code), stacklevel=2)
