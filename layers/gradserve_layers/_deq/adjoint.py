"""The linear solve behind every derivative: u = g + Jᵀu."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gradserve_layers._deq.gauge import Gauge
from gradserve_layers._deq.report import SolveReport
from gradserve_layers._deq.solvers import Task
from gradserve_layers._deq.solving import Solution, solve

Product = Callable[[Tensor], Tensor]  # with Jᵀ

# float16's normal numbers run from 2⁻¹⁴ to 2¹⁶, so the cell may make these 2⁸ times smaller or 2¹² times larger.
_FLOAT16_PEAK, _FLOAT16_RANGE = 2.0**4, 2.0**-10


def solve_adjoint(transposed: Product, g: Tensor, task: Task) -> Solution:
    """The residual of each sample and scale is relative to its own size, however small it is beside the others.

    Tiny numbers underflow, in the cell or when squared, so g is scaled to 1. Scaling each row by itself would be wrong
    for a cell that mixes rows. Instead, the parts that are too small get a solve of their own, and the solutions add.
    """
    peaks = _peaks(g, task)
    (top,) = task.ranks.largest([float(peaks.max())])
    if top == 0 or not math.isfinite(top):
        # An overflow from further on passes through, as it does in any layer: a GradScaler waits to see it.
        report = SolveReport(task.solver, 0, 0.0 if top == 0 else math.nan, top == 0)
        return Solution(g if top == 0 else g.masked_fill(peaks.max().isfinite(), math.nan), report, "converged")

    peak, span = (_FLOAT16_PEAK, _FLOAT16_RANGE) if task.overflows_early else (1.0, torch.finfo(g.dtype).tiny ** 0.25)
    too_small = (peaks > 0) & (peaks / top < span)
    rest = None
    if task.ranks.any(bool(too_small.any())):
        rest = torch.cat([block * too_small[:, at, None] for at, block in enumerate(g.split(task.widths, 1))], 1)
    unit = (g if rest is None else g - rest) / top * peak

    def f(u: Tensor) -> Tensor:
        return unit + transposed(u)

    solution = solve(f, unit, f(unit), task)
    solution = replace(solution, z=solution.z / peak * top)
    return solution if rest is None else _sum(solution, solve_adjoint(transposed, rest, task))


def phantom_adjoint(transposed: Product, g: Tensor, steps: int, task: Task) -> Solution:
    """The first terms of u = Σ (Jᵀ)ⁱ g, as `steps` unrolled evaluations at the fixed point give (Geng et al., 2021).

    The residual is that of the sum without its last term, which takes no further product.
    """
    before, u = torch.zeros_like(g), g
    for _ in range(steps - 1):
        before, u = u, g + transposed(u)
    residual = Gauge(before, u, task).measure(before, u).residual
    return Solution(u, SolveReport("phantom", steps - 1, residual, residual <= task.tol), "converged")


def _peaks(g: Tensor, task: Task) -> Tensor:
    """The largest entry of each sample and scale."""
    blocks = g.abs().split(task.widths, 1)
    peaks = torch.stack([block.amax(1) if block.numel() else g.new_zeros(len(g)) for block in blocks], 1)
    return peaks.amax(0, keepdim=True) if task.mixes_samples else peaks


def _sum(first: Solution, second: Solution) -> Solution:
    worse = max(first, second, key=lambda solution: (solution.ending == "non_finite", solution.report.residual))
    report = replace(worse.report, evaluations=first.report.evaluations + second.report.evaluations)
    return replace(worse, z=first.z + second.z, report=report)
