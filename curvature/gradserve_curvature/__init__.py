"""Exact derivatives of a PyTorch model's loss over a whole data set."""

from gradserve_curvature._cuts import count_samples
from gradserve_curvature._data_loss import DataLoss, Derivative, Pieces
from gradserve_curvature._errors import (
    CurvatureError,
    DataError,
    ModelError,
    NonFiniteError,
    NotDifferentiableError,
    UnsplittableError,
)
from gradserve_curvature._ggn import GGN
from gradserve_curvature._gradient import gradient
from gradserve_curvature._hessian import Hessian
from gradserve_curvature._operator import Curvature

__all__ = [
    "GGN",
    "Curvature",
    "CurvatureError",
    "DataError",
    "DataLoss",
    "Derivative",
    "Hessian",
    "ModelError",
    "NonFiniteError",
    "NotDifferentiableError",
    "Pieces",
    "UnsplittableError",
    "count_samples",
    "gradient",
]
