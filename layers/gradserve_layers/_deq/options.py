"""The layer's options, as they hold for one call. They are checked at each, since a schedule may set them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, TypedDict

from torch import nn

from gradserve_layers._deq.solvers import BUDGET_OF_ONE, SOLVERS
from gradserve_layers._errors import InputError

SolverName = Literal["auto", "fixed_point", "anderson", "broyden"]

MOST_PHANTOM_STEPS = 10_000  # each keeps its graph


class CallOptions(TypedDict, total=False):
    tol: float
    max_iter: int
    solver: SolverName
    on_unconverged: Literal["raise", "warn"]
    backward_tol: float | None
    backward_max_iter: int | None
    backward_solver: SolverName | None
    phantom_steps: int | None


@dataclass(frozen=True)
class Options:
    """A backward option that the user left as None has the forward one's value here."""

    tol: float
    max_iter: int
    solver: str
    on_unconverged: str
    backward_tol: float
    backward_max_iter: int
    backward_solver: str
    phantom_steps: int | None


_NAMES = tuple(field.name for field in fields(Options))


def default_budget(solver: str, on_unconverged: str) -> int:
    """Room for `auto` to give each of the other three its own budget, if its earlier stages take at most two more."""
    return 5 * BUDGET_OF_ONE if solver == "auto" and on_unconverged == "raise" else BUDGET_OF_ONE


def options_of(layer: nn.Module, given: Mapping[str, object]) -> Options:
    if unknown := given.keys() - set(_NAMES):
        message = f"A DEQ has no option `{min(unknown)}`. It has {', '.join(_NAMES)}."
        raise InputError(message, "To give the cell more inputs, make `x` a tuple or a dict.", layer=layer)
    values: dict[str, Any] = {name: getattr(layer, name) for name in _NAMES} | dict(given)

    def require(name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"The DEQ's `{name}` is {values[name]!r}, and must be {expected}.", layer=layer)

    for name in ("tol", "max_iter", "solver"):
        if values[f"backward_{name}"] is None:
            values[f"backward_{name}"] = values[name]
    for prefix in ("", "backward_"):
        tol = values[f"{prefix}tol"]
        require(f"{prefix}solver", values[f"{prefix}solver"] in SOLVERS, f"one of {', '.join(SOLVERS)}")
        require(f"{prefix}tol", isinstance(tol, int | float) and tol >= 0, "a number of at least 0")
        require(f"{prefix}max_iter", is_count(values[f"{prefix}max_iter"]), "a whole number above 0")
    require("on_unconverged", values["on_unconverged"] in ("raise", "warn"), '"raise" or "warn"')
    steps = values["phantom_steps"]
    is_few = steps is None or (is_count(steps) and steps <= MOST_PHANTOM_STEPS)
    require("phantom_steps", is_few, f"a whole number from 1 to {MOST_PHANTOM_STEPS:,}, or None")
    return Options(**values)


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
