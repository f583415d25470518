"""Extreme eigenpairs by Lanczos (1950), fully reorthogonalised, with thick restarts and a search for what it missed."""

import sys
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
from gradserve_curvature._estimators.krylov import KrylovBasis, RitzPairs
from gradserve_curvature._estimators.missed import Search, search_beyond
from gradserve_curvature._estimators.precision import (
    ROUNDING_IN_EPS,
    asked_for_half,
    for_measuring,
    in_enough_precision,
)
from gradserve_curvature._estimators.products import Products, Progress, SymmetricOperator, check_count, flatten_finite
from gradserve_curvature._estimators.real_form import for_both_parts, real_form
from gradserve_curvature._estimators.room import make_room
from gradserve_curvature._estimators.vectors import Draws, norm
from gradserve_curvature._tensors.dtypes import dtype_name
from gradserve_curvature._tensors.trees import Tree

Which = Literal["largest", "smallest", "magnitude"]

_SIDES = {"largest": (1,), "smallest": (-1,), "magnitude": (1, -1)}
_DEFAULT_BASIS_BYTES = 2**28


@dataclass(frozen=True)
class EigenResult:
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
) -> EigenResult:
    """The k most extreme eigenvalues of M, or with a positive `preconditioner` P, of P^-½·M·P^-½.

    Each comes back as often as it occurs. Whatever the spectrum and `start`, an eigenvalue that lies beyond the last
    one returned by more than the tolerance escapes a search with probability below 1 in 1,000, over `seed`.
    `memory_budget` is in bytes, for the basis; a few working vectors and the result come on top.
    """
    check_stopping(tol, on_unconverged)

    def compute(matrix: SymmetricOperator) -> EigenResult:
        real, half = real_form(matrix), asked_for_half(matrix)
        _check_options(real, k, which, tol, max_products)
        products = Products(real, max_products, progress)
        scaling = None if preconditioner is None else _inverse_root(real, for_both_parts(matrix, preconditioner))
        goal = tol / 2 if half else tol  # the rest is for rounding
        capacity = _capacity(real, k, memory_budget)
        make_room(real, f"eigen with k={k:,}", "Lower k", vectors=capacity + (k if eigenvectors else 0))
        lanczos = _Lanczos(products, scaling, k, _SIDES[which], goal, capacity, seed)
        is_complete = lanczos.run(None if start is None else _unit_start(real, start))
        wanted, known = lanczos.ritz.taken(slice(k)), lanczos.basis.known
        residuals = lanczos.residuals(wanted)
        vectors = wanted.coordinates.to(known) @ known if eigenvectors or half else known[:0]
        if half:  # the recurrence knows nothing of such rounding
            products.go_on_with(real_form(for_measuring(matrix)), k)
            residuals = lanczos.measured(vectors, wanted.values)
        if not is_complete:
            raise_or_warn(_shortfall(residuals, tol, products.done), on_unconverged)
        elif half and (worst := float(residuals.max())) > tol:
            raise_or_warn(stopped_by_rounding("eigen", worst, tol, products.done, half), on_unconverged)
        named = real.unflatten(vectors) if eigenvectors else None
        return EigenResult(wanted.values.clone(), named, residuals, products.done)

    return in_enough_precision(op, compute, tol)


class _Lanczos:
    def __init__(
        self,
        products: Products,
        scaling: Tensor | None,
        k: int,
        sides: tuple[int, ...],
        tol: float,
        capacity: int,
        seed: int,
    ) -> None:
        self._products, self._scaling, self._k, self._sides, self._tol = products, scaling, k, sides, tol
        self._op, self._capacity, self._draws = products.op, capacity, Draws(products.op, seed)
        self._matrix_norm = 0.0
        self.basis = KrylovBasis(self._op, self._multiply, capacity)
        self.ritz = self.basis.ritz_pairs()

    def run(self, start: Tensor | None) -> bool:
        """Whether the wanted pairs converged, and proved to be the most extreme, before the products ran out."""
        lead = start
        while self._converge(lead):
            nothing_missed, lead = self._search()
            if lead is None or not self._products.left:
                return nothing_missed
        return False

    def residuals(self, pairs: RitzPairs) -> Tensor:
        # The recurrence's residual goes on falling where the true one has met rounding.
        rounding = torch.finfo(self._op.dtype).eps * self._matrix_norm
        lengths: Tensor = pairs.couplings.norm(dim=1).clamp(min=rounding)
        return lengths / self._scales(pairs.values)

    def measured(self, vectors: Tensor, values: Tensor) -> Tensor:
        """The residuals of these pairs, by products of their own."""
        pairs = zip(vectors, values.tolist(), strict=True)
        lengths = values.new_tensor([norm(self._multiply(v).sub_(v, alpha=value)) for v, value in pairs])
        return lengths / self._scales(values)

    def _converge(self, lead: Tensor | None) -> bool:
        while self._products.left:
            if not self.basis.has_room_for(1 if lead is None else 2):
                self._restart()
            if lead is not None:
                self.basis.take_in(lead)
            elif len(unconverged := self._unconverged()):
                self.basis.advance(unconverged[0])
            else:  # at the start, or in an invariant subspace of fewer than k dimensions
                self.basis.take_in(self._draws.normal())
            lead = None
            self._update_ritz_pairs()
            if len(self.ritz.values) >= self._k and not len(self._unconverged()):
                return True
        return False

    def _search(self) -> Search:
        if len(self.basis.known) == self._op.size:
            return Search(nothing_missed=True)
        last = self.ritz.values[self._k - 1]
        tau = float(self._extremeness(last) + self._tol * self._scales(last))
        for side in self._sides:
            z = self._draws.normal()
            search = search_beyond(tau, side, self.basis, self.ritz, self._multiply, z, self._products.left)
            if not search.nothing_missed:
                break
        return search

    def _restart(self) -> None:
        # Half of the spare rows keep the next best pairs, which is what makes a restart lose little.
        spare = self._capacity - self._k - len(self.basis.frontier) - 3
        self.basis.restart(self.ritz.taken(slice(self._k + max(0, spare // 2))))
        self._update_ritz_pairs()

    def _update_ritz_pairs(self) -> None:
        ritz = self.basis.ritz_pairs()
        self.ritz = ritz.taken(self._extremeness(ritz.values).argsort(descending=True, stable=True))
        self._matrix_norm = max(self._matrix_norm, float(ritz.values.abs().max()))

    def _unconverged(self) -> Tensor:
        """The residuals, as directions in the frontier, of the wanted pairs that are not yet good enough."""
        wanted = self.ritz.taken(slice(self._k))
        return wanted.couplings[self.residuals(wanted) > self._tol]

    def _extremeness(self, values: Tensor) -> Tensor:
        return values.abs() if len(self._sides) == 2 else self._sides[0] * values

    def _scales(self, values: Tensor) -> Tensor:
        rounding = ROUNDING_IN_EPS * torch.finfo(self._op.dtype).eps * self._matrix_norm
        return values.abs().clamp(min=max(rounding, sys.float_info.min) / self._tol)

    def _multiply(self, vector: Tensor) -> Tensor:
        if self._scaling is None:
            return self._products(vector[None])[0]
        return self._products((self._scaling * vector)[None])[0].mul_(self._scaling)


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


def _capacity(op: SymmetricOperator, k: int, memory_budget: int | None) -> int:
    """The rows of the basis. At the least: k Ritz vectors, their residuals, and room to go on."""
    row_bytes = op.size * op.dtype.itemsize
    ample = max(128, 4 * k)  # more rows cost more in reorthogonalisation than they save in products
    if memory_budget is None:
        return min(op.size, ample, max(2 * k + 20, _DEFAULT_BASIS_BYTES // row_bytes))
    check_count("memory_budget", memory_budget, least=0)
    least = min(op.size, 2 * k + 4)
    if memory_budget < least * row_bytes:
        raise ModelError(
            f"A memory budget of {memory_budget:,} bytes is too small for k={k}: "
            f"the basis needs {least} vectors, or {least * row_bytes:,} bytes.",
            "Allow more memory, lower k, or choose fewer parameters with params.",
            memory_budget=memory_budget,
            needed=least * row_bytes,
        )
    return min(op.size, ample, memory_budget // row_bytes)


def _one_vector(op: SymmetricOperator, name: str, vector: Tree) -> Tensor:
    rows: Tensor = torch.atleast_2d(flatten_finite(op, name, vector))
    if len(rows) != 1:
        raise DataError(f"The {name} is a stack of {len(rows)} vectors.", "Give one, shaped like the parameters.")
    return rows[0]


def _unit_start(op: SymmetricOperator, start: Tree) -> Tensor:
    flat = _one_vector(op, "start", start)
    if not (length := norm(flat)):
        raise DataError("The start is all zeros.", "Give a guess at an eigenvector, or leave start out.")
    return flat / length


def _inverse_root(op: SymmetricOperator, preconditioner: Tree) -> Tensor:
    flat = _one_vector(op, "preconditioner", preconditioner)
    if count := int((flat <= 0).sum()):
        names = [name for name, part in op.unflatten(flat).items() if (part <= 0).any()]
        raise DataError(
            f"The preconditioner is zero or negative in {count} entries, in {listed(names)}.",
            "Make every entry positive, as Adam does by adding its eps.",
            names=names[:100],
            count=count,
        )
    return flat.rsqrt()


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
