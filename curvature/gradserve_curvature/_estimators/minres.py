"""MINRES, which needs M to be symmetric but not definite.

Paige and Saunders (1975), "Solution of sparse indefinite systems of linear equations".
"""

import math
from collections.abc import Generator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gradserve_curvature._estimators.products import Products
from gradserve_curvature._estimators.vectors import dot, norm

_T = TypeVar("_T")
_Iteration = Generator[Tensor, Tensor, _T]  # yields a vector and is sent its product, so that several can share a pass


class Outcome(NamedTuple):
    x: Tensor
    residual: float
    stalled: bool
    history: list[float]
    rounding: float
    """ε‖M‖‖x‖/‖b‖: about the least residual that a product can show."""
    is_solvable: bool
    """The last recurrence met its goal, as it cannot where the matrix is singular."""


class Minres:
    def __init__(self, max_products: int) -> None:
        self._left = max_products
        self._matrix_norm = 0.0
        self._history: list[float] = []
        self._met_goal = False

    def solve(self, b: Tensor, tol: float) -> _Iteration[Outcome]:
        """The recurrence's residual drifts from the true one, so measure that, and solve again for what remains."""
        x, r = torch.zeros_like(b), b
        b_norm = r_norm = norm(b)
        stalled = False
        self._history.append(1.0 if b_norm else 0.0)
        while r_norm > tol * b_norm and self._left > 1 and not stalled:
            # Aiming a little lower leaves room for the drift.
            corrections = yield from self._corrections(r, r_norm, min(0.9 * tol * b_norm, r_norm / 2), b_norm)
            x_before, progress_mark = x, 0.9 * r_norm
            for correction in corrections:
                candidate = correction.add_(x_before)
                remainder = b - (yield candidate)
                self._left -= 1
                if (remainder_norm := norm(remainder)) < r_norm:
                    x, r, r_norm = candidate, remainder, remainder_norm
                self._history.append(r_norm / b_norm)
                if r_norm <= max(progress_mark / 2, tol * b_norm) or not self._left:
                    break
            stalled = r_norm > progress_mark and self._left > 1
        rounding = torch.finfo(b.dtype).eps * self._matrix_norm * norm(x)
        return Outcome(x, r_norm / (b_norm or 1.0), stalled, self._history, rounding / (b_norm or 1.0), self._met_goal)

    def _corrections(self, r: Tensor, r_norm: float, goal: float, b_norm: float) -> _Iteration[tuple[Tensor, Tensor]]:
        """Minimise φ = ‖r − Mx‖ over a growing Krylov space, until φ meets the goal or drowns in rounding.

        Gives the last iterate, and the nearest to a least-squares solution: past that, a singular M makes x diverge.
        """
        eps = torch.finfo(r.dtype).eps
        x, least_squares, v_before, d, d_before = (torch.zeros_like(r) for _ in range(5))
        v, phi, least_slope = r / r_norm, r_norm, math.inf
        beta, cos, sin, delta_bar, epsilon = 0.0, -1.0, 0.0, 0.0, 0.0
        while self._left > 1:
            w = (yield v).sub_(v_before, alpha=beta)
            self._left -= 1
            self._history.append(phi / b_norm)  # until this product gives a step
            alpha = dot(v, w)
            beta_next = norm(w.sub_(v, alpha=alpha))
            self._matrix_norm = max(self._matrix_norm, math.hypot(beta, alpha, beta_next))
            rounding = eps * self._matrix_norm

            # The next column (ε, δ, γ) of R in the QR factors of Lanczos's tridiagonal matrix.
            delta, gamma_bar = cos * delta_bar + sin * alpha, sin * delta_bar - cos * alpha
            epsilon_next, delta_bar = sin * beta_next, -cos * beta_next
            slope = math.hypot(gamma_bar, delta_bar)  # ‖M(r − Mx)‖/φ
            if slope < least_slope:
                least_slope = slope
                least_squares.copy_(x)
            if slope <= 10 * rounding:  # what remains is in the null space
                break
            gamma = math.hypot(gamma_bar, beta_next)
            cos, sin = gamma_bar / gamma, beta_next / gamma
            d, d_before = d_before.mul_(-epsilon).sub_(d, alpha=delta).add_(v).div_(gamma), d
            if 10 * rounding * abs(cos) * norm(d) > 1:  # the step's own rounding would rival what it removes
                break
            x.add_(d, alpha=cos * phi)
            phi *= sin
            self._history[-1] = phi / b_norm
            if phi <= max(goal, rounding * norm(x)):
                break
            v, v_before, beta, epsilon = w.div_(beta_next), v, beta_next, epsilon_next
        self._met_goal = phi <= goal
        return x, least_squares


def in_lockstep(iterations: list[_Iteration[Outcome]], products: Products) -> list[Outcome]:
    outcomes: dict[int, Outcome] = {}
    answers: dict[int, Tensor | None] = dict.fromkeys(range(len(iterations)))
    while True:
        asked: dict[int, Tensor] = {}
        for at, answer in answers.items():
            try:
                asked[at] = next(iterations[at]) if answer is None else iterations[at].send(answer)
            except StopIteration as finished:
                outcomes[at] = finished.value
        if not asked:
            return [outcomes[at] for at in range(len(iterations))]
        answers = dict(zip(asked, products(torch.stack(list(asked.values()))), strict=True))
