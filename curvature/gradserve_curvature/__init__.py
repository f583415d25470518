"""Exact derivatives of a PyTorch model's loss over a whole data set."""

from gradserve_curvature._cuts import count_samples
from gradserve_curvature._data_loss import DataLoss, Derivative, Pieces
from gradserve_curvature._errors import (
    CurvatureError,
    CurvatureWarning,
    DataError,
    ModelError,
    NonFiniteError,
    NotDifferentiableError,
    UnsplittableError,
)
from gradserve_curvature._estimators.convergence import ConvergenceError
from gradserve_curvature._estimators.density import DensityResult, density
from gradserve_curvature._estimators.diagonal import DiagonalResult, diagonal
from gradserve_curvature._estimators.eigen import EigenResult, eigen
from gradserve_curvature._estimators.room import Workspace, watching_workspaces
from gradserve_curvature._estimators.solve import SolveResult, solve
from gradserve_curvature._estimators.trace import TraceResult, trace
from gradserve_curvature._fisher import Fisher
from gradserve_curvature._ggn import GGN
from gradserve_curvature._gradient import gradient
from gradserve_curvature._hessian import Hessian
from gradserve_curvature._influence import InfluenceResult, influence
from gradserve_curvature._jvp import jvp
from gradserve_curvature._names import NameIndex
from gradserve_curvature._operator import Curvature
from gradserve_curvature._outputs import BatchOutput, DataOutput, forward
from gradserve_curvature._per_sample import per_sample_gradient
from gradserve_curvature._sample_jacobians import jacobian

__all__ = [
    "GGN",
    "BatchOutput",
    "ConvergenceError",
    "Curvature",
    "CurvatureError",
    "CurvatureWarning",
    "DataError",
    "DataLoss",
    "DataOutput",
    "DensityResult",
    "Derivative",
    "DiagonalResult",
    "EigenResult",
    "Fisher",
    "Hessian",
    "InfluenceResult",
    "ModelError",
    "NameIndex",
    "NonFiniteError",
    "NotDifferentiableError",
    "Pieces",
    "SolveResult",
    "TraceResult",
    "UnsplittableError",
    "Workspace",
    "count_samples",
    "density",
    "diagonal",
    "eigen",
    "forward",
    "gradient",
    "influence",
    "jacobian",
    "jvp",
    "per_sample_gradient",
    "solve",
    "trace",
    "watching_workspaces",
]
