"""What happens when an iteration falls short of its tolerance."""

import warnings
from typing import Literal

import torch

from gradserve_curvature._errors import ConvergenceError, ConvergenceWarning, ModelError
from gradserve_curvature._tensors.dtypes import dtype_name

OnUnconverged = Literal["raise", "warn"]


def check_stopping(tol: float, on_unconverged: str) -> None:
    if not isinstance(tol, int | float) or not 0 < tol < 1:
        raise ModelError(f"tol is {tol!r}.", "Give a relative residual between 0 and 1, such as 1e-4.", option="tol")
    if on_unconverged not in ("raise", "warn"):
        raise ModelError(f"on_unconverged is {on_unconverged!r}.", "Give 'raise' or 'warn'.", option="on_unconverged")


def stopped_by_rounding(
    subject: str, residual: float, tol: float, products: int, dtype: torch.dtype
) -> ConvergenceError:
    wider = "" if dtype == torch.float64 else ", or leave dtype out, so that a precision is chosen that can meet tol"
    return ConvergenceError(
        f"{subject} has a relative residual of {residual:.3g} after {products} products, above tol={tol:g}: "
        f"the rounding of products in {dtype_name(dtype)} allows no less.",
        f"Raise tol above that{wider}.",
        residual=residual,
        tol=tol,
        products=products,
    )


def raise_or_warn(error: ConvergenceError, on_unconverged: OnUnconverged) -> None:
    if on_unconverged == "raise":
        raise error
    warnings.warn(ConvergenceWarning(f"{error.message} {error.hint}", error.code), stacklevel=5)
