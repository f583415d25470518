"""Exact derivatives of a PyTorch model's loss over a whole data set."""

from gradserve_curvature._attribution.attribution import AttributionResult, attribution
from gradserve_curvature._attribution.index import Index, index
from gradserve_curvature._attribution.influence import InfluenceResult, choose_damping, influence
from gradserve_curvature._attribution.self_influence import SelfInfluenceResult, self_influence
from gradserve_curvature._data.cuts import count_samples
from gradserve_curvature._derivatives.gradient import gradient
from gradserve_curvature._derivatives.jacobian import jacobian
from gradserve_curvature._derivatives.jvp import jvp
from gradserve_curvature._derivatives.per_sample import per_sample_gradient
from gradserve_curvature._errors import (
    ConvergenceError,
    CurvatureError,
    CurvatureWarning,
    DataError,
    ModelError,
    NonFiniteError,
    NotDifferentiableError,
    UnsplittableError,
)
from gradserve_curvature._estimators.density import DensityResult, density
from gradserve_curvature._estimators.diagonal import DiagonalResult, diagonal
from gradserve_curvature._estimators.eigen import EigenResult, eigen
from gradserve_curvature._estimators.room import Workspace, watching_workspaces
from gradserve_curvature._estimators.solve import SolveResult, solve
from gradserve_curvature._estimators.trace import TraceResult, trace
from gradserve_curvature._kronecker.ekfac import EKFAC
from gradserve_curvature._kronecker.factors import Factors
from gradserve_curvature._kronecker.fitting import factors
from gradserve_curvature._kronecker.ggn_diagonal import GGNDiagonal, ggn_diagonal
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._landscape.landscape import LandscapeResult, landscape
from gradserve_curvature._laplace.laplace import LaplaceResult, laplace
from gradserve_curvature._loss.data_loss import DataLoss, Derivative, Pieces
from gradserve_curvature._matrices.base import Curvature
from gradserve_curvature._matrices.fisher import Fisher
from gradserve_curvature._matrices.ggn import GGN
from gradserve_curvature._matrices.hessian import Hessian
from gradserve_curvature._sweep.outputs import BatchOutput, DataOutput, forward
from gradserve_curvature._tensors.names import NameIndex
from gradserve_curvature._tensors.out_of_memory import is_out_of_memory
from gradserve_curvature._tensors.parameters import parameter_groups
from gradserve_curvature._tensors.shelf import Shelf

__all__ = [
    "EKFAC",
    "GGN",
    "AttributionResult",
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
    "Factors",
    "Fisher",
    "GGNDiagonal",
    "Hessian",
    "Index",
    "InfluenceResult",
    "LandscapeResult",
    "LaplaceResult",
    "ModelError",
    "NameIndex",
    "NonFiniteError",
    "NotDifferentiableError",
    "Pieces",
    "Resources",
    "SelfInfluenceResult",
    "Shelf",
    "SolveResult",
    "TraceResult",
    "UnsplittableError",
    "Workspace",
    "attribution",
    "choose_damping",
    "count_samples",
    "density",
    "diagonal",
    "eigen",
    "factors",
    "forward",
    "ggn_diagonal",
    "gradient",
    "index",
    "influence",
    "is_out_of_memory",
    "jacobian",
    "jvp",
    "landscape",
    "laplace",
    "parameter_groups",
    "per_sample_gradient",
    "self_influence",
    "solve",
    "trace",
    "watching_workspaces",
]
