"""What the caller is told about a solve that failed."""

import warnings

import torch
from torch import nn

from gradserve_layers._deq.solvers import Task
from gradserve_layers._deq.solving import Solution
from gradserve_layers._errors import ConvergenceError, ConvergenceWarning, NonFiniteError

_HOW_TO_KEEP_STABLE = (
    "make the cell contract: add `jacobian_penalty()` to the loss, or bound its weights with weight decay or "
    "`spectral_norm`, so that `spectral_radius()` stays below 1"
)


def judge(solution: Solution, task: Task, *, warn: bool, layer: nn.Module | None) -> None:
    """Raise or warn, unless the solve converged."""
    if solution.ending == "converged":
        return
    report, direction = solution.report, "backward" if task.is_adjoint else "forward"
    if warn and solution.ending != "non_finite":
        # With no figure that changes, Python shows this once and not at every step.
        warnings.warn(
            f"The DEQ's {direction} solve did not converge to a residual of {task.tol:g} within "
            f"{task.max_iter} evaluations, and returns its best iterate. Its `report` has the residual.",
            ConvergenceWarning,
            stacklevel=2,
        )
        return
    place = _worst_place(solution, task)
    where = " in " + ", ".join(f"{name} {at}" for name, at in place.items()) if place else ""
    if solution.ending == "non_finite":
        what = "The derivative of the DEQ's cell" if task.is_adjoint else "The DEQ's cell"
        raise NonFiniteError(
            f"{what} gave NaN or infinity in the {direction} solve{where}.",
            "Check the input, `z0` and the weights, and look for a root, logarithm or division at zero in the cell: "
            "the state starts at zero unless you pass `z0`.",
            layer=layer,
            direction=direction,
            evaluations=report.evaluations,
            **place,
        )
    outcome = "diverged" if solution.ending == "diverged" else "did not converge"
    raise ConvergenceError(
        f"The DEQ's {direction} solve {outcome}{where}: after {report.evaluations} evaluations its best relative "
        f"residual is {report.residual:.3g}, and the tolerance is {task.tol:g}.",
        _advice(solution, task),
        layer=layer,
        direction=direction,
        residual=min(report.residual, torch.finfo(torch.float64).max),
        tol=task.tol,
        evaluations=report.evaluations,
        solver=task.solver,
        **place,
    )


def _worst_place(solution: Solution, task: Task) -> dict[str, int]:
    """The sample and the scale, of those that there are several of. Nothing, if the fault lies with another rank."""
    assert solution.residuals is not None
    residuals = solution.residuals.nan_to_num(torch.inf, torch.inf)
    if task.ranks.are_several and residuals.max() <= task.tol:
        return {}
    samples, scales = residuals.shape
    sample, scale = divmod(int(residuals.argmax()), scales)
    return {name: at for name, at, count in (("sample", sample, samples), ("scale", scale, scales)) if count > 1}


def _advice(solution: Solution, task: Task) -> str:
    prefix = "backward_" if task.is_adjoint else ""
    if task.tol < 4 * task.eps and solution.report.residual < 30 * task.eps:
        return f"That is the level of rounding ({task.eps:.1g}). Raise `{prefix}tol`, or compute in a wider dtype."
    steps = [_HOW_TO_KEEP_STABLE]
    if solution.ending == "out_of_budget":
        steps.append(f"raise `{prefix}max_iter` or `{prefix}tol`")
    if task.solver != "auto":
        steps.append(f'use `{prefix}solver="auto"`')
    if len(task.widths) > 1:
        steps.append("join a scale that holds only rounding errors with another, since each is held to the tolerance")
    return f'Try this: {"; ".join(steps)}. To train on a fixed budget, pass `on_unconverged="warn"`.'
