"""The linear solve behind every derivative: u = g + Jᵀu."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gradserve_layers._deq.report import SolveReport
from gradserve_layers._deq.solvers import SOLVERS
from gradserve_layers._deq.solving import Options, Solution, solve


def solve_adjoint(transposed: Callable[[Tensor], Tensor], g: Tensor, options: Options) -> Solution:
    """Each row's residual is relative to that row, however small it is beside the others.

    Squares of tiny numbers underflow, so g is scaled to 1. Scaling each row by itself would be wrong for a cell
    that mixes rows. Instead, rows that are too small for the scale get a solve of their own, and the solutions add.
    """
    shape = g.shape
    if options.mixes_samples:
        g = g.reshape(1, -1)
    peaks = g.abs().amax(1, keepdim=True) if g.numel() else g.new_zeros(1, 1)
    top = float(peaks.max())
    if top == 0 or not math.isfinite(top):
        # An overflow from further on passes through, as it does in any layer: a GradScaler waits to see it.
        report = SolveReport(SOLVERS[options.solver]().name, 0, 0.0 if top == 0 else math.nan, top == 0)
        return Solution(g.reshape(shape), report, "converged")

    too_small = (peaks > 0) & (peaks / top < torch.finfo(g.dtype).tiny ** 0.25)
    rest = g * too_small if too_small.any() else None
    unit = (g if rest is None else g - rest) / top

    def f(u: Tensor) -> Tensor:
        return unit + transposed(u.reshape(shape)).reshape_as(u)

    solution = solve(f, unit, f(unit), options)
    solution = replace(solution, z=(solution.z * top).reshape(shape))
    return solution if rest is None else _sum(solution, solve_adjoint(transposed, rest.reshape(shape), options))


def _sum(first: Solution, second: Solution) -> Solution:
    worse = max(first, second, key=lambda solution: (solution.ending == "non_finite", solution.report.residual))
    report = replace(worse.report, evaluations=first.report.evaluations + second.report.evaluations)
    return Solution(first.z + second.z, report, worse.ending)
