"""Mx = b, with a residual that is measured, and a true reason if it is too large."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradserve_curvature._errors import ConvergenceError, DataError
from gradserve_curvature._estimators.convergence import (
    OnUnconverged,
    check_stopping,
    raise_or_warn,
    stopped_by_rounding,
)
from gradserve_curvature._estimators.minres import Minres, SolveState
from gradserve_curvature._estimators.precision import asked_for_half, can_widen, for_measuring, in_enough_precision
from gradserve_curvature._estimators.preconditioning import inverse_root
from gradserve_curvature._estimators.products import (
    COPIES_OF_A_ROW_IN_A_PASS,
    Products,
    Progress,
    SymmetricOperator,
    check_budget,
    check_count,
    finished,
    flatten_finite,
    resumed,
    row_bytes,
)
from gradserve_curvature._estimators.real_form import real_form
from gradserve_curvature._estimators.room import make_room
from gradserve_curvature._estimators.vectors import norm
from gradserve_curvature._tensors.dtypes import TooCoarse, dtype_name
from gradserve_curvature._tensors.journal import NO_JOURNAL, Journal
from gradserve_curvature._tensors.trees import Tree

_VECTORS_OF_MINRES = 9  # for each right-hand side, with itself and its product
_VECTORS_AT_REST = 3  # b, x and the residual


@dataclass(frozen=True)
class SolveResult:
    """What `solve` gives.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> solve(matrix, torch.ones(8)).solution.shape
        torch.Size([8])
    """

    solution: Tree
    """In the form of the vector given."""
    residual: float
    """‖b − Mx‖ / ‖b‖, measured by a product of its own; of several vectors, the worst."""
    products: int
    histories: list[list[float]] = field(default_factory=list, repr=False)
    """For each vector, its relative residual at the start and after each product."""


def solve(
    op: SymmetricOperator,
    vector: Tree,
    *,
    start: Tree = None,
    preconditioner: Tree = None,
    tol: float = 1e-4,
    max_products: int = 1000,
    on_unconverged: OnUnconverged = "raise",
    memory_budget: int | None = None,
    progress: Progress | None = None,
    journal: Journal = NO_JOURNAL,
) -> SolveResult:
    """M⁻¹·vector. Stacked vectors share their passes over the data, and each may take `max_products`.

    Args:
        op: A `Hessian`, a `GGN` or a `Fisher`.
        vector: A mapping by name, a list in order or a flat tensor. Several are stacked on a new first axis.
        start: A guess at the solution, or one for each of a stack. It is dropped if zeros have a smaller residual.
        preconditioner: A positive diagonal that resembles the matrix, shaped like the parameters. It saves products.
        tol: The largest relative residual of the solve.
        max_products: The most products to spend on a vector.
        on_unconverged: If `tol` is missed, "raise" a `ConvergenceError`, or "warn" and return the best answer.
        memory_budget: In bytes. Of a stack, only as many vectors as fit are solved for at a time.
        progress: Is told the products done, and the most there can be.
        journal: Where a job saves the work, and finds it again.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> solve(matrix, torch.ones(matrix.size)).residual <= 1e-4
        True
    """
    check_stopping(tol, on_unconverged)
    check_count("max_products", max_products)
    check_budget(memory_budget)

    def compute(matrix: SymmetricOperator) -> SolveResult:
        return solve_as_it_is(
            matrix, vector, tol, max_products, on_unconverged, progress, journal, memory_budget, start, preconditioner
        )

    return in_enough_precision(op, compute, tol, journal)


def solve_as_it_is(
    matrix: SymmetricOperator,
    vector: Tree,
    tol: float,
    max_products: int,
    on_unconverged: OnUnconverged,
    progress: Progress | None,
    journal: Journal,
    memory_budget: int | None = None,
    start: Tree = None,
    preconditioner: Tree = None,
) -> SolveResult:
    """For a caller within `in_enough_precision`."""
    op, half = real_form(matrix), asked_for_half(matrix)
    flat = flatten_finite(op, "vector", vector)
    rows = torch.atleast_2d(flat)
    if not len(rows):
        raise DataError("The stack of vectors is empty.", "Give at least one vector.")
    products = Products(op, max_products * len(rows), progress, journal=journal)
    goal = tol / 2 if half else tol  # the rest is for rounding

    def first_state() -> SolveState:
        at_once, guesses = _at_once(op, len(rows), memory_budget), _guesses(op, start, len(rows))
        scaling = None if preconditioner is None else inverse_root(matrix, preconditioner)
        return SolveState(list(rows), goal, max_products, at_once, guesses=guesses, scaling=scaling)

    state = resumed(first_state, products)
    state.allow(max_products)
    outcomes = finished(state, products).solves
    if any(outcome.residual > goal and not outcome.stalled for outcome in outcomes):
        journal.keep()
    if any(outcome.stalled and outcome.residual > tol for outcome in outcomes) and can_widen(matrix):
        raise TooCoarse(torch.float64)  # only that can tell a singular matrix from an ill-conditioned one
    x, residuals = torch.stack([outcome.x for outcome in outcomes]), [outcome.residual for outcome in outcomes]
    if half:  # such products share their rounding with the solution, and so flatter it
        products.go_on_with(real_form(for_measuring(matrix)), len(rows))
        residuals = [norm(b - image) / (norm(b) or 1.0) for b, image in zip(rows, products(x), strict=True)]
        for outcome, residual in zip(outcomes, residuals, strict=True):
            outcome.history.append(residual)
    worst = max(range(len(rows)), key=residuals.__getitem__)
    if residuals[worst] > tol:
        subject = "solve" if flat.ndim == 1 else f"solve, for vector {worst},"
        error = _shortfall(subject, outcomes[worst], residuals[worst], tol, products, half)
        raise_or_warn(error, on_unconverged)
    solution = _in_the_form_of(vector, x.reshape(flat.shape), op, matrix)
    return SolveResult(solution, residuals[worst], products.done, [outcome.history for outcome in outcomes])


def _guesses(op: SymmetricOperator, start: Tree, count: int) -> list[Tensor]:
    if start is None:
        return []
    rows = torch.atleast_2d(flatten_finite(op, "start", start))
    if len(rows) not in (1, count):
        problem = f"The start is a stack of {len(rows)} vectors, and there are {count} to solve for."
        raise DataError(problem, "Give one guess, or one for each vector.")
    return list(rows.expand(count, -1))


def _at_once(op: SymmetricOperator, count: int, memory_budget: int | None) -> int:
    at_once = count
    if memory_budget is not None:
        at_once = max(
            1, min(count, memory_budget // ((_VECTORS_OF_MINRES + COPIES_OF_A_ROW_IN_A_PASS) * row_bytes(op)))
        )
    asked = "A solve for one vector" if count == 1 else f"A solve for {count:,} vectors"
    fewer = "Allow more memory" if count == 1 else "Solve for fewer vectors at once"
    make_room(op, asked, fewer, vectors=_VECTORS_OF_MINRES * at_once + _VECTORS_AT_REST * (count - at_once))
    return at_once


def _in_the_form_of(vector: Tree, x: Tensor, op: SymmetricOperator, matrix: SymmetricOperator) -> Tree:
    if isinstance(vector, Tensor):
        return x if op is matrix else matrix.flatten(op.unflatten(x))
    return op.unflatten(x) if isinstance(vector, Mapping) else list(op.unflatten(x).values())


def _shortfall(
    subject: str, outcome: Minres, residual: float, tol: float, products: Products, half: torch.dtype | None
) -> ConvergenceError:
    dtype = products.op.dtype
    if half and (outcome.stalled or outcome.residual <= tol):
        error = stopped_by_rounding(subject, residual, tol, products.done, half)
        return ConvergenceError(error.message, f"{error.hint} More damping lessens the rounding.", **error.details)
    if outcome.stalled and residual <= min(30 * outcome.rounding, math.sqrt(torch.finfo(dtype).eps)):
        return stopped_by_rounding(subject, residual, tol, products.done, dtype)
    reached = f"a relative residual of {residual:.3g} after {products.done} products, above tol={tol:g}"
    if outcome.stalled and outcome.is_solvable:
        message = f"{subject} stalled at {reached}: the products are too inexact to show less."
        hint = "Tighten the tolerance of any solver in the model, such as a DEQ's; or raise tol, or the damping."
    elif outcome.stalled:
        message = f"{subject} stalled at {reached}: the matrix is singular, as far as {dtype_name(dtype)} can tell."
        hint = f"Add damping, or more of it{'' if dtype == torch.float64 else '; or make dtype float64'}."
    else:
        message = f"{subject} reached {reached}."
        hint = "Raise max_products or tol; or add damping, with which fewer products are needed."
    return ConvergenceError(message, hint, residual=residual, tol=tol, products=products.done)
