"""Exact derivatives of a PyTorch model's loss over a whole data set."""

from gradserve_curvature._data_loss import DataLoss, Derivative
from gradserve_curvature._errors import CurvatureError, DataError, ModelError, NonFiniteError, NotDifferentiableError
from gradserve_curvature._gradient import gradient
from gradserve_curvature._hessian import Hessian

__all__ = [
    "CurvatureError",
    "DataError",
    "DataLoss",
    "Derivative",
    "Hessian",
    "ModelError",
    "NonFiniteError",
    "NotDifferentiableError",
    "gradient",
]
