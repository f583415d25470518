"""A sequence of invertible blocks that keeps no activations."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from gradserve_layers._errors import InputError
from gradserve_layers._reversible.couplings import AdditiveCoupling, Coupling, half_steps
from gradserve_layers._reversible.fixed_point import Grid
from gradserve_layers._reversible.multiscale import OnFirst
from gradserve_layers._reversible.naming import is_transformed, naming, unscriptable
from gradserve_layers._reversible.steps import Applied, Call, Join, Split, State, Step, WholeBlock, run, starting_state
from gradserve_layers._reversible.tape import Tape
from gradserve_layers._torch_internals import (
    backward_hook_tables,
    child_table,
    forward_hooks,
    forward_pre_hooks,
)


@dataclass(frozen=True)
class ReversibleReport:
    """The relative error of the input that the last backward pass rebuilt, and the bound that it was held to.

    Args:
        reconstruction_error: None before the first backward pass.
        tol: None before the first backward pass.

    Examples:
        >>> block = AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2))
        >>> net = Reversible(block)
        >>> net(torch.randn(5, 4)).sum().backward()
        >>> net.report.reconstruction_error <= net.report.tol
        True
    """

    reconstruction_error: float | None = None
    tol: float | None = None


class Reversible(nn.Module):
    """Like `nn.Sequential`, but the backward pass rebuilds each block's input from its output.

    Args:
        *blocks: Modules with an `inverse` method, from one tensor or several to one or several.
        exact: Carry additive couplings in fixed point, so that nothing drifts.
        tol: If the rebuilt input, or what a block computes when it runs again, is further than this from the first
            time, the backward pass raises `InversionError`. By default, set by the dtype.

    Examples:
        >>> block = AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2))
        >>> net = Reversible(block)
        >>> net(torch.randn(5, 4)).sum().backward()
        >>> block.f.weight.grad.shape
        torch.Size([2, 2])
    """

    exact: bool = False
    tol: float | None = None
    report: ReversibleReport = ReversibleReport()

    def __init__(self, *blocks: nn.Module, exact: bool = False, tol: float | None = None) -> None:
        super().__init__()
        if tol is not None and not tol >= 0:
            raise InputError(
                f"Reversible got tol={tol}.", "Give a relative error of zero or more, or None for the default."
            )
        self.exact, self.tol = exact, tol
        for index, block in enumerate(blocks):
            if not isinstance(block, nn.Module) or not callable(getattr(block, "inverse", None)):
                raise InputError(
                    f"Block {index} ({type(block).__name__}) of Reversible is not a module with an `inverse` method.",
                    "Pass the blocks one by one, as in Reversible(*blocks). AdditiveCoupling(f, g) makes an "
                    "invertible block of any two modules.",
                    block=str(index),
                )
            self.add_module(str(index), block)
        with naming(self):
            self._check_blocks(inverse=False, logdet=False)

    @property
    def blocks(self) -> tuple[nn.Module, ...]:
        return tuple(block for block in child_table(self).values() if block is not None)

    def __len__(self) -> int:
        return len(child_table(self))

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self.blocks)

    def __getitem__(self, index: int | slice) -> nn.Module:
        if isinstance(index, slice):
            return Reversible(*self.blocks[index], exact=self.exact, tol=self.tol)
        return self.blocks[index]

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        state.pop("report", None)
        return state

    def __prepare_scriptable__(self) -> NoReturn:
        raise unscriptable(self)

    def extra_repr(self) -> str:
        return f"exact={self.exact}, tol={self.tol}"

    def forward(self, x: Any, /, *args: Any, logdet: bool = False, **kwargs: Any) -> Any:
        """y, or with `logdet=True` also log|det ∂y/∂x| for each sample. Extra arguments reach every block."""
        return self._run(x, args, kwargs, inverse=False, logdet=logdet)

    def inverse(self, y: Any, /, *args: Any, logdet: bool = False, **kwargs: Any) -> Any:
        """x, or with `logdet=True` also log|det ∂x/∂y| for each sample."""
        return self._run(y, args, kwargs, inverse=True, logdet=logdet)

    def _run(self, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, inverse: bool, logdet: bool) -> Any:
        # A compiled graph would save other tensors than its replay.
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(self._run)(x, args, kwargs, inverse=inverse, logdet=logdet)
        start = starting_state(self, x)
        call = Call(self, start, args, kwargs, inverse=inverse, logdet=logdet, tol=self.tol)
        with naming(self):
            self._check_blocks(inverse, logdet)
            # torch.func forbids replacing saved tensors, and a captured graph has no place for a tape or a grid.
            end, volume = run(self._steps(call, None), start, call) if is_transformed() else self._record(start, call)
        return (end.nested(), volume) if logdet else end.nested()

    def _record(self, start: State, call: Call) -> Applied:
        def report(error: float) -> None:
            self.report = ReversibleReport(error, call.tol)

        start, grid = self._on_grid(start, call)
        steps = self._steps(call, grid)
        applied = Tape(call, start, report).record(steps, start) if torch.is_grad_enabled() else run(steps, start, call)
        if grid is not None:
            grid.check_range()
        return applied

    def _on_grid(self, start: State, call: Call) -> tuple[State, Grid | None]:
        if not self.exact or start.values[0].is_meta:
            return start, None
        start = call.widened(start)
        grid = Grid(start.values[0], call)
        return grid.snap(start), grid

    def _named_blocks(self, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
        """With those of nested networks, each of which would otherwise keep its own input and output."""
        for name, block in child_table(self).items():
            if isinstance(block, Reversible) and is_plain(block, Reversible) and self._has_settings_of(block):
                yield from block._named_blocks(f"{prefix}{name}.")
            elif block is not None:
                yield prefix + name, block

    def _has_settings_of(self, other: "Reversible") -> bool:
        return (self.exact or not other.exact) and other.tol in (None, self.tol)

    def _steps(self, call: Call, grid: Grid | None) -> list[Step]:
        blocks = list(self._named_blocks())
        steps: list[Step] = []
        for name, block in reversed(blocks) if call.inverse else blocks:
            if not (isinstance(block, Coupling) and is_plain(block, Coupling)):
                steps.append(WholeBlock(call, name, block))
                continue
            if steps and isinstance(steps[-1], Join) and steps[-1].dim == block.dim:
                steps.pop()
            else:
                steps.append(Split(call, name, None, block.dim))
            steps += [*half_steps(block, call, name, grid), Join(call, name, None, block.dim)]
        return steps

    def _check_blocks(self, inverse: bool, logdet: bool) -> None:
        for name, block in self._named_blocks() if self.exact or logdet else ():
            if self.exact and not (isinstance(block, AdditiveCoupling) and is_plain(block, Coupling)):
                raise InputError(
                    f"exact=True takes only AdditiveCouplings with no hooks and no methods of their own, "
                    f"and block {name} ({type(block).__name__}) is not one.",
                    "Put that block between two exact Reversibles, or leave `exact` off. Hooks on f and g are fine.",
                    layer=self,
                    block=name,
                )
            if logdet and not takes_logdet(block, inverse):
                raise InputError(
                    f"Block {name} ({type(block).__name__}) cannot give its log-determinant.",
                    "Give its `forward` and `inverse` the argument `logdet=False`; with True, return "
                    "`(output, logdet)`.",
                    layer=self,
                    block=name,
                )


def is_plain(block: nn.Module, base: type[Coupling] | type[Reversible]) -> bool:
    """Whether running the block's parts is the same as calling it."""
    hooks = (forward_pre_hooks(block), forward_hooks(block), *backward_hook_tables(block))
    return not any(hooks) and all(
        getattr(getattr(block, name), "__func__", None) is getattr(base, name) for name in ("forward", "inverse")
    )


def takes_logdet(block: nn.Module, inverse: bool) -> bool:
    if isinstance(block, OnFirst):
        return takes_logdet(block.block, inverse)
    method: Any = block.inverse if inverse else block.forward
    parameters = inspect.signature(method).parameters
    return "logdet" in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
