"""Rules for the next iterate of z = f(z). Each row of a matrix is a system of its own."""

from collections.abc import Callable

from gradserve_layers._deq.solvers.anderson import Anderson
from gradserve_layers._deq.solvers.auto import Auto
from gradserve_layers._deq.solvers.broyden import Broyden
from gradserve_layers._deq.solvers.fixed_point import FixedPoint
from gradserve_layers._deq.solvers.interface import Iterate, Solver

__all__ = ["SOLVERS", "Iterate", "Solver"]

SOLVERS: dict[str, Callable[[], Solver]] = {solver.name: solver for solver in (Auto, FixedPoint, Anderson, Broyden)}
