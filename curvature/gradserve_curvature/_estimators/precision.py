"""Which dtype an estimator's products are computed in: one that can meet its tolerance, unless the caller chose one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Self, TypeVar

import torch

from gradserve_curvature._estimators.products import SymmetricOperator
from gradserve_curvature._tensors.dtypes import TooCoarse, dtype_name, is_narrower
from gradserve_curvature._tensors.journal import NO_JOURNAL, Journal
from gradserve_curvature._tensors.tf32 import use_full_precision

ROUNDING_IN_EPS = 8  # what a product cannot resolve, as a multiple of ε·‖M‖

_Op = TypeVar("_Op", bound=SymmetricOperator)
_T = TypeVar("_T")


class Widenable(ABC):
    """A matrix that can compute its products in another dtype."""

    asked_dtype: torch.dtype | None

    @property
    @abstractmethod
    def can_read_again(self) -> bool: ...

    @abstractmethod
    def widened(self, dtype: torch.dtype, *, always: bool = False, keeps_graphs: bool = True) -> Self: ...

    @abstractmethod
    def refusing_rounding(self, eps: float) -> AbstractContextManager[None]: ...

    @abstractmethod
    def for_its_diagonal(self) -> AbstractContextManager[None]: ...


def in_enough_precision(op: _Op, compute: Callable[[_Op], _T], tol: float = 1e-4, journal: Journal = NO_JOURNAL) -> _T:
    """`compute` is given the matrix in that dtype. If it raises `TooCoarse`, it starts again in the dtype named."""
    with ExitStack() as undo:
        use_full_precision(undo, on_cpu=op.device.type == "cpu")  # for the estimator's own arithmetic
        return _in_wide_enough(op, compute, tol, journal)


def _in_wide_enough(op: _Op, compute: Callable[[_Op], _T], tol: float, journal: Journal) -> _T:
    if not isinstance(op, Widenable) or asked_for_half(op):
        return compute(op)
    dtype = op.dtype.to_real()
    if tol < ROUNDING_IN_EPS * torch.finfo(dtype).eps and can_widen(op):
        dtype = torch.float64
    needed = journal.noted("precision")
    matrix = op.widened(dtype) if needed is None else op.widened(getattr(torch, needed), always=True)
    while True:
        try:
            with matrix.refusing_rounding(tol / ROUNDING_IN_EPS):
                return compute(matrix)
        except TooCoarse as coarse:
            journal.note("precision", dtype_name(coarse.needed))
            matrix = op.widened(coarse.needed, always=True)


def can_widen(op: SymmetricOperator) -> bool:
    """Whether float64 is yet to be tried, and may be."""
    is_free = isinstance(op, Widenable) and op.asked_dtype in (None, torch.float64) and op.can_read_again
    return is_free and op.dtype.to_real() != torch.float64 and op.device.type != "mps"


def asked_for_half(op: SymmetricOperator) -> torch.dtype | None:
    """The dtype that the caller chose, if its products are too coarse to measure their own residual."""
    asked = op.asked_dtype if isinstance(op, Widenable) else None
    return asked if asked is not None and is_narrower(asked, torch.float32) else None


def for_measuring(op: _Op) -> _Op:
    """The matrix in float32 at least, if the caller chose less. It keeps no graph, as memory may be why."""
    if not isinstance(op, Widenable) or not asked_for_half(op):
        return op
    return op.widened(op.dtype.to_real(), always=True, keeps_graphs=False)
