"""What the caller is told about a solve that failed."""

import warnings
from typing import Literal

import torch
from torch import nn

from gradserve_layers._deq.solving import Options, Solution
from gradserve_layers._errors import ConvergenceError, ConvergenceWarning, NonFiniteError

Direction = Literal["forward", "backward"]


def judge(
    solution: Solution, options: Options, direction: Direction, *, warn: bool, eps: float, layer: nn.Module | None
) -> None:
    """Raise or warn, unless the solve converged. `eps` is the precision in which the cell computes."""
    report = solution.report
    if solution.ending == "converged":
        return
    if solution.ending == "non_finite":
        what = "The DEQ's cell" if direction == "forward" else "The derivative of the DEQ's cell"
        raise NonFiniteError(
            f"{what} gave NaN or infinity in the {direction} solve.",
            "Check the input, `z0` and the weights, and look for a root, logarithm or division at zero in the cell: "
            "the state starts at zero unless you pass `z0`.",
            layer=layer,
            direction=direction,
            evaluations=report.evaluations,
        )
    if warn:
        # With no figure that changes, Python shows this once and not at every step.
        warnings.warn(
            f"The DEQ's {direction} solve did not converge to a residual of {options.tol:g} within "
            f"{options.max_iter} evaluations, and returns its best iterate. Its `report` has the residual.",
            ConvergenceWarning,
            stacklevel=2,
        )
        return
    outcome = "diverged" if solution.ending == "diverged" else "did not converge"
    raise ConvergenceError(
        f"The DEQ's {direction} solve {outcome}: after {report.evaluations} evaluations its best relative residual "
        f"is {report.residual:.3g}, and the tolerance is {options.tol:g}.",
        _advice(solution, options, "" if direction == "forward" else "backward_", eps),
        layer=layer,
        direction=direction,
        residual=min(report.residual, torch.finfo(torch.float64).max),
        tol=options.tol,
        evaluations=report.evaluations,
        solver=options.solver,
    )


def _advice(solution: Solution, options: Options, prefix: str, eps: float) -> str:
    if options.tol < 4 * eps and solution.report.residual < 30 * eps:
        return f"That is the level of rounding ({eps:.1g}). Raise `{prefix}tol`, or compute in a wider dtype."
    steps = [f"raise `{prefix}max_iter` or `{prefix}tol`"] if solution.ending == "out_of_budget" else []
    if options.solver != "auto":
        steps.append(f'use `{prefix}solver="auto"`')
    steps.append("make the cell contract, with smaller weights, a normalisation or `jacobian_penalty()`")
    return f'Try this: {"; ".join(steps)}. To train on a fixed budget, pass `on_unconverged="warn"`.'
