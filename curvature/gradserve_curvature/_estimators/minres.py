"""MINRES, which needs M to be symmetric but not definite.

Paige and Saunders (1975), "Solution of sparse indefinite systems of linear equations".
"""

import math
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from torch import Tensor

from gradserve_curvature._estimators.products import Products
from gradserve_curvature._estimators.vectors import dot, norm, stacked
from gradserve_curvature._tensors.state import State


@dataclass(eq=False)
class Recurrence(State):
    """Minimises φ = ‖r − Mx‖ over a growing Krylov space, until φ meets the goal or drowns in rounding."""

    v: Tensor
    v_before: Tensor
    d: Tensor
    d_before: Tensor
    x: Tensor
    least_squares: Tensor
    """The iterate nearest to a least-squares solution. Past that, a singular M makes x diverge."""
    phi: float
    goal: float
    matrix_norm: float
    least_slope: float = math.inf
    beta: float = 0.0
    cos: float = -1.0
    sin: float = 0.0
    delta_bar: float = 0.0
    epsilon: float = 0.0

    def take(self, product: Tensor) -> bool:
        """One step, given M·v. Whether another can help."""
        w = product.sub_(self.v_before, alpha=self.beta)
        alpha = dot(self.v, w)
        beta_next = norm(w.sub_(self.v, alpha=alpha))
        self.matrix_norm = max(self.matrix_norm, math.hypot(self.beta, alpha, beta_next))
        rounding = torch.finfo(w.dtype).eps * self.matrix_norm

        # The next column (ε, δ, γ) of R in the QR factors of Lanczos's tridiagonal matrix.
        cos, sin = self.cos, self.sin
        delta, gamma_bar = cos * self.delta_bar + sin * alpha, sin * self.delta_bar - cos * alpha
        epsilon_next, self.delta_bar = sin * beta_next, -cos * beta_next
        slope = math.hypot(gamma_bar, self.delta_bar)  # ‖M(r − Mx)‖/φ
        if slope < self.least_slope:
            self.least_slope = slope
            self.least_squares.copy_(self.x)
        if slope <= 10 * rounding:  # what remains is in the null space
            return False
        gamma = math.hypot(gamma_bar, beta_next)
        self.cos, self.sin = gamma_bar / gamma, beta_next / gamma
        d = self.d_before.mul_(-self.epsilon).sub_(self.d, alpha=delta).add_(self.v).div_(gamma)
        self.d, self.d_before = d, self.d
        if 10 * rounding * abs(self.cos) * norm(d) > 1:  # the step's own rounding would rival what it removes
            return False
        self.x.add_(d, alpha=self.cos * self.phi)
        self.phi *= self.sin
        if self.phi <= max(self.goal, rounding * norm(self.x)):
            return False
        self.v, self.v_before, self.beta, self.epsilon = w.div_(beta_next), self.v, beta_next, epsilon_next
        return True


@dataclass(eq=False)
class Minres(State):
    """Mx = b. The recurrence's residual drifts from the true one, so measure that, and solve again for what remains.

    With a diagonal `scaling` S, the recurrence solves S·M·S·y = S·r, and x gains S·y.
    """

    b: Tensor
    b_norm: float
    tol: float
    products_left: int
    x: Tensor
    r: Tensor
    r_norm: float
    history: list[float]
    recurrence: Recurrence | None = None
    candidates: list[Tensor] = field(default_factory=list)  # for x, from the last recurrence, yet to be measured
    progress_mark: float = 0.0  # what their residual must beat
    matrix_norm: float = 0.0
    stalled: bool = False
    is_solvable: bool = False
    """The last recurrence met its goal, as it cannot where the matrix is singular."""
    scaling: Tensor | None = None
    unit: float = 1.0  # ‖r‖ / ‖S·r‖, as the recurrence began

    @classmethod
    def start(cls, b: Tensor, tol: float, max_products: int, guess: Tensor | None, scaling: Tensor | None) -> "Minres":
        """A guess is dropped if its residual is larger than that of zeros."""
        b_norm = norm(b)
        solve = cls(b, b_norm, tol, max_products, torch.zeros_like(b), b, b_norm, [1.0 if b_norm else 0.0])
        solve.scaling = scaling
        if guess is not None and b_norm:
            solve.candidates, solve.progress_mark = [guess.clone()], 4 * b_norm
        else:
            solve._recur_if_needed()
        return solve

    @property
    def asked(self) -> Tensor | None:
        """The vector whose product is wanted next, if any is."""
        return next(iter(self.candidates), None) if self.recurrence is None else self._scaled(self.recurrence.v)

    @property
    def is_done(self) -> bool:
        return self.recurrence is None and not self.candidates

    @property
    def residual(self) -> float:
        return self.r_norm / (self.b_norm or 1.0)

    @property
    def rounding(self) -> float:
        """ε‖M‖‖x‖/‖b‖: about the least residual that a product can show."""
        return torch.finfo(self.b.dtype).eps * self.matrix_norm * norm(self.x) / (self.b_norm or 1.0)

    def take(self, product: Tensor) -> None:
        self.products_left -= 1
        if self.recurrence is None:
            self._measure(self.candidates.pop(0), product)
        else:
            self._recur(self.recurrence, product)

    def allow(self, more_products: int) -> None:
        self.products_left = max(self.products_left + more_products, min(2, self.products_left))
        if self.is_done:
            self._recur_if_needed()

    def _recur_if_needed(self) -> None:
        enough = self.tol * self.b_norm
        if self.r_norm > enough and self.products_left > 1 and not self.stalled:
            goal = min(0.9 * enough, self.r_norm / 2)  # aiming a little lower leaves room for the drift
            v_before, d, d_before, x, least_squares = (torch.zeros_like(self.r) for _ in range(5))
            phi = norm(r := self._scaled(self.r))
            if self.scaling is not None:  # ‖r‖ ≤ ‖S·r‖ / min S
                goal, self.unit = goal * float(self.scaling.min()), self.r_norm / phi
            self.recurrence = Recurrence(r / phi, v_before, d, d_before, x, least_squares, phi, goal, self.matrix_norm)

    def _scaled(self, vector: Tensor) -> Tensor:
        return vector if self.scaling is None else vector * self.scaling

    def _recur(self, recurrence: Recurrence, product: Tensor) -> None:
        goes_on = recurrence.take(self._scaled(product))
        self.history.append(self.unit * recurrence.phi / self.b_norm)
        if not goes_on or self.products_left <= 1:
            self.matrix_norm, self.is_solvable = recurrence.matrix_norm, recurrence.phi <= recurrence.goal
            self.candidates = [self._scaled(y).add_(self.x) for y in (recurrence.x, recurrence.least_squares)]
            self.recurrence, self.progress_mark = None, 0.9 * self.r_norm

    def _measure(self, candidate: Tensor, product: Tensor) -> None:
        remainder = self.b - product
        if (remainder_norm := norm(remainder)) < self.r_norm:
            self.x, self.r, self.r_norm = candidate, remainder, remainder_norm
        self.history.append(self.residual)
        is_good = self.r_norm <= max(self.progress_mark / 2, self.tol * self.b_norm)
        if is_good or not self.products_left or not self.candidates:
            self.candidates = []
            self.stalled = self.r_norm > self.progress_mark and self.products_left > 1
            self._recur_if_needed()


@dataclass(eq=False)
class SolveState(State):
    """Solves step together, `at_once` at a time, so that they share each pass over the data."""

    waiting: list[Tensor]  # right-hand sides
    tol: float
    max_products: int
    at_once: int
    solves: list[Minres] = field(default_factory=list)
    guesses: list[Tensor] = field(default_factory=list)  # one for each that waits, if there are any
    scaling: Tensor | None = None

    @property
    def is_done(self) -> bool:
        return not self.waiting and all(solve.is_done for solve in self.solves)

    def allow(self, max_products: int) -> None:
        """In all, for each solve."""
        for solve in self.solves:
            solve.allow(max_products - self.max_products)
        self.max_products = max_products

    def step(self, products: Products) -> None:
        if all(solve.is_done for solve in self.solves):
            for b, guess in zip_longest(self.waiting[: self.at_once], self.guesses[: self.at_once]):
                self.solves.append(Minres.start(b, self.tol, self.max_products, guess, self.scaling))
            del self.waiting[: self.at_once], self.guesses[: self.at_once]
        if asked := {solve: vector for solve in self.solves if (vector := solve.asked) is not None}:
            for solve, product in zip(asked, products(stacked(list(asked.values()))), strict=True):
                solve.take(product)
