"""A matrix as SciPy's solvers take it."""

from typing import Any

import torch

from gradserve_curvature._estimators.precision import in_enough_precision
from gradserve_curvature._estimators.products import SymmetricOperator
from gradserve_curvature._estimators.real_form import real_form
from gradserve_curvature._tensors.dtypes import dtype_name


def as_linear_operator(op: SymmetricOperator) -> Any:
    from scipy.sparse.linalg import LinearOperator  # optional

    size, dtype = real_form(op).size, dtype_name(op.dtype.to_real())

    def times(columns: Any) -> Any:
        rows = torch.tensor(columns.reshape(size, -1).T.copy())
        return in_enough_precision(op, lambda matrix: real_form(matrix).apply(rows)).cpu().numpy().T

    return LinearOperator((size, size), times, rmatvec=times, matmat=times, rmatmat=times, dtype=dtype)
