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
    """Why there is no answer. `code` names the kind of reason.

    Args:
        message: What happened, and where.
        hint: What to do.
        **details: The figures, as plain values.

    Examples:
        >>> try:
        ...     DataLoss(nn.Linear(3, 2), [], "mse", wrt="output")
        ... except CurvatureError as error:
        ...     print(error.hint)
        Use 'params', 'input' or 'both'.
    """

    code: ClassVar[str]

    def __init__(self, message: str, hint: str = "", **details: Any) -> None:
        super().__init__(message)
        self.message, self.hint, self.details = message, hint, details
        self._problem = message
        if hint:
            self.add_note(hint)

    def in_batch(self, index: int) -> None:
        """Say in which of the data's batches it was found."""
        self._found_in(f"Batch {index}")
        self.details["batch"] = index

    def in_query(self) -> None:
        """Say that it was found in the query, which is no batch of the data."""
        self._found_in("In the query")
        self.details.pop("batch", None)

    def _found_in(self, place: str) -> None:
        self.message = f"{place}: {self._problem}"
        self.args = (self.message,)


class DataError(CurvatureError, ValueError):
    """A batch or a vector does not fit the model or the loss.

    Args:
        message: What happened, and where.
        hint: What to do.
        **details: The figures, as plain values.

    Examples:
        >>> try:
        ...     gradient(DataLoss(nn.Linear(3, 2), torch.ones(8, 3), "mse"))
        ... except DataError as error:
        ...     print(error.details)
        {'expected': 'target', 'batch': 0}
    """

    code = "invalid_data"

    def advise(self, hint: str) -> None:
        self.hint, self.__notes__ = hint, [hint]


class ModelError(CurvatureError, ValueError):
    """The model, the loss and the options do not fit together.

    Args:
        message: What happened, and where.
        hint: What to do.
        **details: The figures, as plain values.

    Examples:
        >>> try:
        ...     DataLoss(nn.Linear(3, 2), [], "mse", params="fc.*")
        ... except ModelError as error:
        ...     print(error.details)
        {'pattern': 'fc.*'}
    """

    code = "invalid_model"


class ConvergenceError(CurvatureError, RuntimeError):
    """An iteration stopped short. `details` holds the `residual` reached, `tol` and `products`.

    Args:
        message: What happened, and where.
        hint: What to do.
        **details: The figures, as plain values.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> try:
        ...     solve(matrix, torch.ones(8), max_products=2)
        ... except ConvergenceError as error:
        ...     print(error.details["products"])
        2
    """

    code = "not_converged"


class NonFiniteError(CurvatureError, ArithmeticError):
    """The loss or a derivative holds NaN or infinity.

    Args:
        message: What happened, and where.
        hint: What to do.
        **details: The figures, as plain values.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> try:
        ...     matrix @ torch.full((8,), torch.nan)
        ... except NonFiniteError as error:
        ...     print(error.code)
        non_finite
    """

    code = "non_finite"


class NotDifferentiableError(CurvatureError, RuntimeError):
    """An operation lacks the derivative that was asked for.

    Args:
        message: What happened, and where.
        hint: What to do.
        **details: The figures, as plain values.

    Examples:
        >>> def zeta(output, target):
        ...     return torch.special.zeta(output.exp() + 2, 1).sum()
        >>> try:
        ...     gradient(DataLoss(nn.Linear(3, 2), torch.ones(8, 3), zeta))
        ... except NotDifferentiableError as error:
        ...     print(error.details["operation"])
        zeta
    """

    code = "not_differentiable"


class UnsplittableError(CurvatureError, ValueError):
    """Cutting a batch into pieces could change the answer.

    Args:
        reason: A clause that says why.

    Examples:
        >>> try:
        ...     Fisher(nn.Linear(3, 2), [], "mse", pieces=2)
        ... except UnsplittableError as error:
        ...     print(error.reason)
        the Fisher matrix draws its labels for a whole batch at a time
    """

    code = "unsplittable"

    def __init__(self, reason: str) -> None:
        super().__init__(f"The batches cannot be cut into pieces: {reason}.", "Leave `pieces` out.")
        self.reason = reason


class CurvatureWarning(UserWarning):
    """Something to know about an answer.

    Args:
        message: What to know.
        code: What kind of thing it is, such as "unreached".

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=CurvatureWarning):
        ...     result = gradient(DataLoss(nn.Linear(3, 2), torch.ones(8, 3), "sum"))
    """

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
