"""Rules for the next iterate of z = f(z). Each row of a matrix is a system of its own."""

from collections.abc import Callable
from functools import partial

from gradserve_layers._deq.solvers.anderson import Anderson
from gradserve_layers._deq.solvers.auto import BUDGET_OF_ONE, Auto
from gradserve_layers._deq.solvers.broyden import Broyden
from gradserve_layers._deq.solvers.fixed_point import FixedPoint
from gradserve_layers._deq.solvers.interface import Iterate, Rule, Solver, Task
from gradserve_layers._deq.solvers.single import Single

__all__ = ["BUDGET_OF_ONE", "SOLVERS", "Iterate", "Task", "solver_for"]

SOLVERS = ("auto", "fixed_point", "anderson", "broyden")


def solver_for(task: Task) -> Solver:
    rules: dict[str, Callable[[], Rule]] = {
        "fixed_point": FixedPoint,
        "anderson": partial(Anderson, task.ranks),
        "broyden": Broyden,
    }
    return Auto(task) if task.solver == "auto" else Single(rules[task.solver], as_one_system=task.mixes_samples)
