"""Why there is no answer.

CurvatureError
├── DataError               invalid_data
├── ModelError              invalid_model
├── ConvergenceError        not_converged
├── NonFiniteError          non_finite
├── NotDifferentiableError  not_differentiable
└── UnsplittableError       unsplittable
"""

import warnings
from collections.abc import Iterable
from typing import Any, ClassVar


class CurvatureError(Exception):
    """`message` says what happened and where, `hint` what to do, and `details` holds the figures as plain values."""

    code: ClassVar[str]

    def __init__(self, message: str, hint: str = "", **details: Any) -> None:
        super().__init__(message)
        self.message, self.hint, self.details = message, hint, details
        self._problem = message
        if hint:
            self.add_note(hint)

    def in_query(self) -> None:
        """Say that it was found in the query, which is no batch of the data."""
        self._found_in("In the query")
        self.details.pop("batch", None)

    def _found_in(self, place: str) -> None:
        self.message = f"{place}: {self._problem}"
        self.args = (self.message,)


class DataError(CurvatureError, ValueError):
    """A batch or a vector does not fit the model or the loss."""

    code = "invalid_data"

    def advise(self, hint: str) -> None:
        self.hint, self.__notes__ = hint, [hint]

    def in_batch(self, index: int) -> None:
        self._found_in(f"Batch {index}")
        self.details["batch"] = index


class ModelError(CurvatureError, ValueError):
    """The model, the loss and the options do not fit together."""

    code = "invalid_model"


class ConvergenceError(CurvatureError, RuntimeError):
    """An iteration stopped short. `details` holds the `residual` reached, `tol` and `products`."""

    code = "not_converged"


class NonFiniteError(CurvatureError, ArithmeticError):
    """The loss or a derivative holds NaN or infinity."""

    code = "non_finite"


class NotDifferentiableError(CurvatureError, RuntimeError):
    """An operation lacks the derivative that was asked for."""

    code = "not_differentiable"


class UnsplittableError(CurvatureError, ValueError):
    """Cutting a batch into pieces could change the answer. `reason` is a clause that says why."""

    code = "unsplittable"

    def __init__(self, reason: str) -> None:
        super().__init__(f"The batches cannot be cut into pieces: {reason}.", "Leave `pieces` out.")
        self.reason = reason


class CurvatureWarning(UserWarning):
    """Something to know about an answer. `code` says what kind of thing."""

    def __init__(self, message: str, code: str = "other") -> None:
        super().__init__(message)
        self.code = code


class ConvergenceWarning(CurvatureWarning, RuntimeWarning):
    """An estimator was told to return its best answer, and that has not reached the tolerance."""


def warn(code: str, message: str) -> None:
    warnings.warn(CurvatureWarning(message, code), stacklevel=2)


def listed(names: Iterable[object], most: int = 8) -> str:
    """Names for a message, cut short when there are many."""
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest or "nothing"
