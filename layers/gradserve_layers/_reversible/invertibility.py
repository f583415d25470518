"""Whether a module's `inverse` undoes its `forward`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradserve_layers._errors import InputError, InversionError, NonFiniteError
from gradserve_layers._replay import RandomState
from gradserve_layers._reversible.naming import naming
from gradserve_layers._reversible.network import Reversible, is_plain
from gradserve_layers._reversible.snapshot import Snapshot
from gradserve_layers._reversible.steps import Call, State, starting_state
from gradserve_layers._reversible.tape import Tape


@dataclass(frozen=True)
class Invertibility:
    """True if `error`, the relative error of `inverse(forward(x))`, is at most `tol`.

    Args:
        error: What was measured.
        tol: What it was held to.

    Examples:
        >>> block = AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2))
        >>> verdict = is_invertible(block, torch.randn(5, 4))
        >>> bool(verdict), verdict.error <= verdict.tol
        (True, True)
    """

    error: float
    tol: float

    def __bool__(self) -> bool:
        return self.error <= self.tol


def is_invertible(module: nn.Module, x: Any, /, *args: Any, tol: float | None = None, **kwargs: Any) -> Invertibility:
    """Run `module` on `x` and back, as a backward pass would: each block with the dropout masks that it drew.

    `x`, the module's state and the generators are left as they were.

    Args:
        module: Has an `inverse` method.
        x: One tensor, or several.
        *args: Reach both directions.
        tol: The largest relative error. By default, set by the dtype.
        **kwargs: Reach both directions.

    Examples:
        >>> block = AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2))
        >>> bool(is_invertible(block, torch.randn(5, 4)))
        True
    """
    if not isinstance(module, nn.Module) or not callable(getattr(module, "inverse", None)):
        raise InputError(
            f"is_invertible got a {type(module).__name__}, not a module with an `inverse` method.",
            "Give it one, or for a sequence of invertible blocks pass Reversible(*blocks).",
        )
    net = module if isinstance(module, Reversible) and is_plain(module, Reversible) else Reversible(module)
    start = starting_state(module, x)
    start = State(tuple(value.detach() for value in start.values), (), start.nesting)
    call = Call(net, start, args, kwargs, inverse=False, logdet=False, tol=net.tol if tol is None else tol)
    before = Snapshot(module)
    before.complete()
    with naming(net), before.restored(), RandomState(start.values[0].device, host=True).replayed():
        return Invertibility(round_trip_error(net, start, call), call.tol)


def round_trip_error(net: Reversible, start: State, call: Call) -> float:
    try:
        net._check_blocks(inverse=False, logdet=False)
        start, grid = net._on_grid(start, call)
        tape = Tape(call, start, report=lambda _: None)
        with torch.enable_grad():
            tape.record(net._steps(call, grid), start)
        if grid is not None:
            grid.check_range()
        return tape.checked_error()
    except (InversionError, NonFiniteError) as failure:
        error: float = failure.details.get("error", math.inf)
        return error if error > call.tol else math.inf
