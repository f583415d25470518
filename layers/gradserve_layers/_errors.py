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
    """`message` says what happened, `hint` what to do, and `details` holds the figures as plain values."""

    code: ClassVar[str]

    def __init__(self, message: str, hint: str = "", *, layer: nn.Module | None = None, **details: Any) -> None:
        super().__init__(message)
        self.message, self.hint, self.layer, self.details = message, hint, layer, details
        if hint:
            self.add_note(hint)


class InputError(LayerError, ValueError):
    """The arguments do not fit the layer."""

    code = "invalid_data"


class ConvergenceError(LayerError, RuntimeError):
    """A solver did not reach its tolerance."""

    code = "not_converged"


class InversionError(LayerError, RuntimeError):
    """A block's input could not be rebuilt from its output."""

    code = "not_invertible"


class NonFiniteError(LayerError, ArithmeticError):
    """A layer met NaN or infinity."""

    code = "non_finite"


class ConvergenceWarning(RuntimeWarning):
    """A solver was told to return its best iterate, and that has not reached the tolerance."""

    code = "not_converged"
