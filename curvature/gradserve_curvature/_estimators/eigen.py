"""Extreme eigenpairs by Lanczos (1950), fully reorthogonalised, with thick restarts and a search for what it missed."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gradserve_curvature._errors import ConvergenceError, DataError, ModelError, listed
from gradserve_curvature._estimators.convergence import (
    OnUnconverged,
    check_stopping,
    raise_or_warn,
    stopped_by_rounding,
)
from gradserve_curvature._estimators.krylov import KrylovBasis
from gradserve_curvature._estimators.lanczos import EigenState, Lanczos
from gradserve_curvature._estimators.precision import (
    ROUNDING_IN_EPS,
    asked_for_half,
    for_measuring,
    in_enough_precision,
)
from gradserve_curvature._estimators.preconditioning import inverse_root
from gradserve_curvature._estimators.products import (
    Products,
    Progress,
    SymmetricOperator,
    check_budget,
    check_count,
    offer,
    one_vector,
    resumed,
    row_bytes,
)
from gradserve_curvature._estimators.real_form import real_form
from gradserve_curvature._estimators.room import make_room
from gradserve_curvature._estimators.vectors import combinations, norm
from gradserve_curvature._tensors.dtypes import dtype_name
from gradserve_curvature._tensors.journal import NO_JOURNAL, Journal
from gradserve_curvature._tensors.spilling import Spill
from gradserve_curvature._tensors.trees import Tree

Which = Literal["largest", "smallest", "magnitude"]

_SIDES = {"largest": (1,), "smallest": (-1,), "magnitude": (1, -1)}
_DEFAULT_BASIS_BYTES = 2**28
_WORKING_VECTORS = 4


@dataclass(frozen=True)
class EigenResult:
    """What `eigen` gives.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> eigen(matrix, k=2).eigenvalues.shape
        torch.Size([2])
    """

    eigenvalues: Tensor
    """Float64, the most extreme first."""
    eigenvectors: dict[str, Tensor] | None
    """Orthonormal, stacked on a new first axis."""
    residuals: Tensor
    """‖Mv − λv‖ / max(|λ|, 8ε‖M‖/tol): an eigenvalue near zero is found to the dtype's rounding, 8ε‖M‖."""
    products: int


def eigen(
    op: SymmetricOperator,
    k: int = 1,
    *,
    which: Which = "largest",
    preconditioner: Tree = None,
    start: Tree = None,
    eigenvectors: bool = True,
    tol: float = 1e-4,
    max_products: int = 1000,
    on_unconverged: OnUnconverged = "raise",
    memory_budget: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    spill: Spill | None = None,
    journal: Journal = NO_JOURNAL,
) -> EigenResult:
    """The k most extreme eigenvalues of M, or with a positive `preconditioner` P, of P^-½·M·P^-½.

    Each comes back as often as it occurs. Whatever the spectrum and `start`, an eigenvalue that lies beyond the last
    one returned by more than the tolerance escapes a search with probability below 1 in 1,000, over `seed`.

    Args:
        op: A `Hessian`, a `GGN` or a `Fisher`.
        k: How many eigenvalues.
        which: The "largest", the "smallest", or the largest in "magnitude".
        preconditioner: The diagonal of P, shaped like the parameters.
        start: A guess at an eigenvector.
        eigenvectors: Whether to return them.
        tol: The largest relative residual of a pair.
        max_products: The most products to spend.
        on_unconverged: If `tol` is missed, "raise" a `ConvergenceError`, or "warn" and return the best answer.
        memory_budget: In bytes, for the basis. A few working vectors and the result come on top.
        seed: Of the random vectors.
        progress: Is told the products done, and the most there can be.
        spill: Where a job lets vectors go that do not fit `memory_budget`.
        journal: Where a job saves the work, and finds it again.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> eigen(matrix, k=2).eigenvectors["weight"].shape
        torch.Size([2, 2, 3])
    """
    check_stopping(tol, on_unconverged)

    def compute(matrix: SymmetricOperator) -> EigenResult:
        real, half = real_form(matrix), asked_for_half(matrix)
        _check_options(real, k, which, tol, max_products)
        products = Products(real, max_products, progress, journal=journal)
        scaling = None if preconditioner is None else inverse_root(matrix, preconditioner)
        goal = tol / 2 if half else tol  # the rest is for rounding

        def first_state() -> EigenState:
            basis = _empty_basis(real, k, k if eigenvectors else 0, memory_budget, spill)
            return EigenState(basis, None if start is None else _unit_start(real, start))

        state = resumed(first_state, products)
        lanczos = Lanczos(state, products, scaling, k, _SIDES[which], goal, seed)
        while not lanczos.is_done:
            lanczos.step()
            offer(state, products)
        if state.phase != "complete":
            journal.keep()
        wanted = lanczos.ritz.taken(slice(k))
        residuals = lanczos.residuals(wanted)
        vectors = combinations(wanted.coordinates[: k if eigenvectors or half else 0], lanczos.basis.known)
        if half:  # the recurrence knows nothing of such rounding
            products.go_on_with(real_form(for_measuring(matrix)), k)
            residuals = lanczos.measured(vectors, wanted.values)
        if state.phase != "complete":
            raise_or_warn(_shortfall(residuals, tol, products.done), on_unconverged)
        elif half and (worst := float(residuals.max())) > tol:
            raise_or_warn(stopped_by_rounding("eigen", worst, tol, products.done, half), on_unconverged)
        named = real.unflatten(vectors) if eigenvectors else None
        return EigenResult(wanted.values.clone(), named, residuals, products.done)

    return in_enough_precision(op, compute, tol, journal)


def _check_options(op: SymmetricOperator, k: int, which: str, tol: float, max_products: int) -> None:
    check_count("k", k)
    if k > op.size:
        raise ModelError(
            f"k is {k}, but the matrix has only {op.size} eigenvalues, one for each number in the chosen parameters.",
            f"Ask for at most {op.size}, or choose more parameters with params.",
            k=k,
            size=op.size,
        )
    if which not in _SIDES:
        raise ModelError(f"which is {which!r}.", f"Give one of {listed(_SIDES)}.", option="which")
    check_count("max_products", max_products, least=k)
    if tol < (least := ROUNDING_IN_EPS * torch.finfo(op.dtype).eps):
        raise ModelError(
            f"tol is {tol:g}, but products in {dtype_name(op.dtype)} cannot show a residual below {least:.2g}.",
            f"Raise tol{'' if op.dtype == torch.float64 else ', or make dtype float64'}.",
            option="tol",
        )


def _empty_basis(
    op: SymmetricOperator, k: int, kept: int, memory_budget: int | None, spill: Spill | None
) -> KrylovBasis:
    """It needs k Ritz vectors, their residuals, and room to go on. With few more rows than that, it restarts often."""
    check_budget(memory_budget)
    least, modest = min(op.size, 2 * k + 4), min(op.size, 2 * k + 20)
    ample = min(op.size, max(128, 4 * k))  # more rows cost more in reorthogonalisation than they save in products
    budget = max(modest * row_bytes(op), _DEFAULT_BASIS_BYTES) if memory_budget is None else memory_budget
    if (fitting := min(ample, budget // row_bytes(op))) >= least:
        make_room(op, f"eigen with k={k:,}", "Lower k", vectors=fitting + kept)
        return KrylovBasis.empty(op, fitting)
    if spill is not None and (fitting := min(modest, spill.bytes // row_bytes(op))) >= least:
        make_room(op, f"eigen with k={k:,}", "Lower k", vectors=max(kept, _WORKING_VECTORS))
        return KrylovBasis.empty(op, fitting, spill)
    raise ModelError(
        f"A memory budget of {memory_budget:,} bytes is too small for k={k}: "
        f"the basis needs {least} vectors, or {least * row_bytes(op):,} bytes.",
        "Allow more memory, lower k, or choose fewer parameters with params.",
        memory_budget=memory_budget,
        needed=least * row_bytes(op),
    )


def _unit_start(op: SymmetricOperator, start: Tree) -> Tensor:
    flat = one_vector(op, "start", start)
    if not (length := norm(flat)):
        raise DataError("The start is all zeros.", "Give a guess at an eigenvector, or leave start out.")
    return flat / length


def _shortfall(residuals: Tensor, tol: float, products: int) -> ConvergenceError:
    worst, converged = float(residuals.max()), int((residuals <= tol).sum())
    if worst <= tol:
        message = f"eigen met tol={tol:g}, but {products} products were too few to rule out a more extreme eigenvalue."
    else:
        message = (
            f"eigen reached a relative residual of {worst:.3g} after {products} products, above tol={tol:g}: "
            f"{converged} of {len(residuals)} eigenvalues converged."
        )
    hint = "Raise max_products or tol, or lower k. Eigenvalues that lie close together, as near zero, converge slowly."
    return ConvergenceError(message, hint, residual=worst, tol=tol, products=products, converged=converged)
