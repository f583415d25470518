"""Runs a solver on z = f(z). Only a residual that was measured counts, so no solver can claim a false success."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from gradserve_layers._deq.gauge import Gauge
from gradserve_layers._deq.report import SolveReport
from gradserve_layers._deq.solvers import Task, solver_for

Ending = Literal["converged", "out_of_budget", "diverged", "non_finite"]


@dataclass(frozen=True)
class Solution:
    z: Tensor
    report: SolveReport
    ending: Ending
    residuals: Tensor | None = None  # for each sample and scale: the closest that it came, or NaN where it broke


def solve(f: Callable[[Tensor], Tensor], z: Tensor, fz: Tensor, task: Task) -> Solution:
    """The best iterate from `z` on. `fz` is f(z), and counts as the first evaluation."""
    solver, gauge = solver_for(task), Gauge(z, fz, task)
    best, lowest, finder = z, math.inf, solver.name
    ending: Ending = "out_of_budget"
    evaluations, history = 1, []
    closest = broken = None
    while True:
        at, rule = gauge.measure(z, fz), solver.name
        history.append(at.residual)
        closest = at.residuals if closest is None else closest.fmin(at.residuals)
        if at.residual < lowest:
            best, lowest, finder = z, at.residual, rule
        if lowest <= task.tol:
            ending = "converged"
            break
        if math.isfinite(at.residual):
            if evaluations == task.max_iter:
                break
            z = solver.step(at)
        else:
            restart = None if evaluations in (1, task.max_iter) else solver.retreat()
            # NaN at an extrapolated point is the solver's doing, and no verdict if it can go on from elsewhere.
            if ending == "out_of_budget" and (restart is None or rule == "fixed_point"):
                has_run_away = task.ranks.any(evaluations > 1 and gauge.has_run_away(z))
                ending, broken = ("diverged", None) if has_run_away else ("non_finite", at.residuals)
            if restart is None:
                break
            z = restart
        fz = f(z)
        evaluations += 1
    report = SolveReport(finder, evaluations, lowest, ending == "converged", tuple(history))
    return Solution(best, report, ending, closest if broken is None else broken)
