"""Why a layer has no right answer.

LayerError
├── InputError        invalid_data
├── ConvergenceError  not_converged
├── InversionError    not_invertible
└── NonFiniteError    non_finite
"""

from typing import Any, ClassVar

from torch import nn


class LayerError(Exception):
    """Why a layer has no answer. `code` names the kind of reason.

    Args:
        message: What happened, and where.
        hint: What to do.
        layer: The layer at fault, if there is one.
        **details: The figures, as plain values.

    Examples:
        >>> try:
        ...     interp1d(torch.tensor([0.0, 2.0, 1.0]), torch.ones(3), torch.ones(1))
        ... except LayerError as error:
        ...     print(error.code)
        invalid_data
    """

    code: ClassVar[str]

    def __init__(self, message: str, hint: str = "", *, layer: nn.Module | None = None, **details: Any) -> None:
        super().__init__(message)
        self.message, self.hint, self.layer, self.details = message, hint, layer, details
        if hint:
            self.add_note(hint)


class InputError(LayerError, ValueError):
    """The arguments do not fit the layer.

    Args:
        message: What happened, and where.
        hint: What to do.
        layer: The layer at fault, if there is one.
        **details: The figures, as plain values.

    Examples:
        >>> try:
        ...     interp1d(torch.tensor([0.0, 2.0, 1.0]), torch.ones(3), torch.ones(1))
        ... except InputError as error:
        ...     print(error.code)
        invalid_data
    """

    code = "invalid_data"


class ConvergenceError(LayerError, RuntimeError):
    """A solver did not reach its tolerance.

    Args:
        message: What happened, and where.
        hint: What to do.
        layer: The layer at fault, if there is one.
        **details: The figures, as plain values.

    Examples:
        >>> try:
        ...     DEQ(lambda z, x: z + x, max_iter=5)(torch.ones(1, 2))
        ... except ConvergenceError as error:
        ...     print(error.details["direction"])
        forward
    """

    code = "not_converged"


class InversionError(LayerError, RuntimeError):
    """A block's input could not be rebuilt from its output.

    Args:
        message: What happened, and where.
        hint: What to do.
        layer: The layer at fault, if there is one.
        **details: The figures, as plain values.

    Examples:
        >>> class Wrong(nn.Linear):
        ...     def inverse(self, y):
        ...         return y
        >>> try:
        ...     Reversible(Wrong(2, 2))(torch.randn(5, 2)).sum().backward()
        ... except InversionError as error:
        ...     print(error.code)
        not_invertible
    """

    code = "not_invertible"


class NonFiniteError(LayerError, ArithmeticError):
    """A layer met NaN or infinity.

    Args:
        message: What happened, and where.
        hint: What to do.
        layer: The layer at fault, if there is one.
        **details: The figures, as plain values.

    Examples:
        >>> try:
        ...     interp1d(torch.tensor([0.0, torch.nan]), torch.ones(2), torch.ones(1))
        ... except NonFiniteError as error:
        ...     print(error.code)
        non_finite
    """

    code = "non_finite"


class ConvergenceWarning(RuntimeWarning):
    """A solver was told to return its best iterate, and that has not reached the tolerance.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        ...     z = DEQ(lambda z, x: z + x, max_iter=5, on_unconverged="warn")(torch.ones(1, 2))
    """

    code = "not_converged"
