"""The two ways to say no: a request is refused, or a job fails."""

import warnings
from typing import Any

from pydantic import BaseModel

from gradserve_common.protocol.codes import WarningCode, about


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
        self.status = about(code).status or 500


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
        retryable = about(self.code).retryable
        return ErrorInfo(
            code=self.code, message=self.message, hint=self.hint, retryable=retryable, details=self.details
        )


class JobWarning(UserWarning):
    """Something to know about a job's answer. `code` says what kind of thing.

    Args:
        message: What to know.
        code: One of those that the manual lists under Errors, such as `unreached`.

    Example:
        ```python
        warnings.simplefilter("error", gradserve.JobWarning)
        ```
    """

    def __init__(self, message: str, code: str = "other") -> None:
        super().__init__(message)
        self.code = code


def warn(code: WarningCode, message: str) -> None:
    """From inside a job, for its record."""
    warnings.warn(JobWarning(message, code), stacklevel=2)
