"""A reversible network as a flat list of steps, each of which can be applied and undone.

Consecutive couplings share one split, so the two streams are joined only where a block needs the whole tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, fx, nn

from gradserve_layers._errors import InputError, InversionError
from gradserve_layers._reversible.accuracy import HALF, default_tolerance, is_autocast, largest_error
from gradserve_layers._reversible.naming import is_transformed, locate
from gradserve_layers._reversible.several import Nesting, call_block, flatten, misfit, nest


class State(NamedTuple):
    """The tensors between two steps. Inside a coupling the first is there as its two halves.

    With `exact=True`, `counts` holds that tensor or its halves in fixed point.
    """

    values: tuple[Tensor, ...]
    counts: tuple[Tensor, ...] = ()
    nesting: Nesting = None

    def nested(self) -> Any:
        return nest(self.values, self.nesting)


Applied = tuple[State, Tensor | None]


def starting_state(layer: nn.Module, x: Any) -> State:
    values, nesting = flatten(x)
    name = type(layer).__name__
    if any(isinstance(value, fx.Proxy) for value in values):
        raise InputError(
            f"torch.fx cannot trace into {name}, whose steps depend on the shape of its input.",
            "Use torch.export, or make the layer a leaf with Tracer.is_leaf_module.",
            layer=layer,
        )
    if what := misfit(x, values):
        raise InputError(
            f"{name} takes one tensor, or a tuple, list or dict of tensors, and got {what}.",
            "Pass what stays unchanged as extra arguments.",
            layer=layer,
        )
    return State(values, (), nesting)


class Call:
    """What the steps of one call share."""

    def __init__(
        self,
        layer: nn.Module,
        start: State,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        inverse: bool,
        logdet: bool,
        tol: float | None = None,
    ) -> None:
        self.layer, self.args, self.kwargs, self.inverse, self.logdet = layer, args, kwargs, inverse, logdet
        x = start.values[0]
        floats = [value for value in start.values if value.is_floating_point() or value.is_complex()] or [x]
        self.tol = max(map(default_tolerance, floats)) if tol is None else tol
        self.listener: Callable[[Tensor], None] | None = None
        """Is shown each tensor that a step's module returns."""
        self._channels_last = x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous()

    def note(self, *results: Tensor) -> None:
        if self.listener is not None:
            for result in results:
                self.listener(result)

    def widened(self, state: State) -> State:
        """Under autocast the streams are float32, where a term in half precision is added with next to no rounding."""
        x, *others = state.values
        if x.dtype not in HALF or not is_autocast(x):
            return state
        # Autocast leaves norms alone, and one with weights in half precision takes no wider input.
        if any(weight.dtype in HALF for weight in self.layer.parameters()):
            return state
        return State((x.float(), *others), state.counts, state.nesting)

    def hand_over(self, x: Tensor, copy: bool = True) -> Tensor:
        """What a module gets. It may write to a copy, and a fixed layout selects the same kernels in a replay."""
        layout = torch.channels_last if self._channels_last and x.dim() == 4 else torch.contiguous_format
        return x.clone(memory_format=layout) if copy else x.contiguous(memory_format=layout)


class Replay(Protocol):
    """The circumstances in which a step was applied."""

    def inverting(self) -> AbstractContextManager[None]:
        """Give the step's module the state and the random numbers that it had, to run it the other way."""

    def recording(self) -> AbstractContextManager[None]:
        """Run the step's module as it ran then, and collect the tensors that autograd saves."""

    def as_input(self, x: Tensor, index: int) -> Tensor:
        """`x` with the dtype and `requires_grad` that the step's input had."""

    def as_inputs(self, values: tuple[Tensor, ...]) -> State:
        """The same for all of the step's input, which is nested as it was."""


@dataclass(slots=True)
class Step(ABC):
    call: Call
    block: str
    module: nn.Module | None

    @abstractmethod
    def apply(self, state: State) -> Applied:
        """The next state, and log|det J| if it is wanted and not zero."""

    @abstractmethod
    def undo(self, state: State, replay: Replay) -> State:
        """The previous state. Repeats, under `replay.recording`, each operation of `apply` that saves a tensor."""

    @property
    def where(self) -> str:
        return f"block {self.block}" if self.block else type(self.call.layer).__name__

    @property
    def place(self) -> str:
        return f"{self.where} of {type(self.call.layer).__name__}" if self.block else self.where


@dataclass(slots=True)
class Split(Step):
    dim: int

    def apply(self, state: State) -> tuple[State, None]:
        x = state.values[0]
        if not -x.dim() <= self.dim < x.dim() or x.shape[self.dim] < 2:
            raise InputError(
                f"A tensor of shape {tuple(x.shape)} cannot be split in two along dim={self.dim}, in {self.where}.",
                "Give the coupling the `dim` of the features, of which there must be at least two.",
                layer=self.call.layer,
                block=self.block,
            )
        return halves(self.call.widened(state), self.dim), None

    def undo(self, state: State, replay: Replay) -> State:
        return whole(state, self.dim)


@dataclass(slots=True)
class Join(Step):
    dim: int

    def apply(self, state: State) -> tuple[State, None]:
        return whole(state, self.dim), None

    def undo(self, state: State, replay: Replay) -> State:
        return halves(state, self.dim)


def halves(state: State, dim: int) -> State:
    def split(parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (*parts[0].tensor_split(2, dim), *parts[1:]) if parts else ()

    return State(split(state.values), split(state.counts), state.nesting)


def whole(state: State, dim: int) -> State:
    def joined(parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (torch.cat(parts[:2], dim), *parts[2:]) if parts else ()

    return State(joined(state.values), joined(state.counts), state.nesting)


@dataclass(slots=True)
class WholeBlock(Step):
    """Any module with `inverse`. Its insides are unknown, so undoing it takes one call in each direction."""

    module: nn.Module

    def apply(self, state: State) -> Applied:
        after, logdet = self._evaluate(state, self.call.inverse, self.call.logdet)
        self.call.note(*after.values)
        return after, logdet

    def undo(self, state: State, replay: Replay) -> State:
        with replay.inverting():
            before, _ = self._evaluate(state, not self.call.inverse, False)
        with replay.recording():
            again, _ = self.apply(replay.as_inputs(before.values))
        # Checked here, because two wrong inverses can cancel before the network's input is reached.
        if (error := largest_error(again.values, state.values)) > self.call.tol:
            raise self.wrong_inverse(error)
        return before

    def wrong_inverse(self, error: float) -> InversionError:
        return InversionError(
            f"The `inverse` of {self.where} ({type(self.module).__name__}) does not undo its `forward`: "
            f"the relative error is {error:.2g}, and tol is {self.call.tol:g}.",
            "Test the block with is_invertible(block, x). If it draws random numbers, do so in submodules that both "
            "directions call.",
            layer=self.call.layer,
            block=self.block,
            error=error,
            tol=self.call.tol,
        )

    def _evaluate(self, state: State, inverse: bool, logdet: bool) -> Applied:
        call = self.call
        given = nest([call.hand_over(value) for value in state.values], state.nesting)
        result = call_block(self.module, inverse, given, call.args, call.kwargs | ({"logdet": True} if logdet else {}))
        has_logdet = isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Tensor)
        output, volume = result if logdet and has_logdet else (result, None)
        values, nesting = flatten(output)
        what = f"a {type(result).__name__}" if logdet and not has_logdet else misfit(output, values)
        if what is None:
            return State(values, (), nesting), volume
        raise InputError(
            f"The `{'inverse' if inverse else 'forward'}` of {self.where} returned {what}.",
            "A block returns one tensor or a tuple of them, or `(output, logdet)` when it is called with logdet=True.",
            layer=call.layer,
            block=self.block,
        )


def is_pair(result: object) -> bool:
    return isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(part, Tensor) for part in result)


def run(
    steps: Iterable[Step], state: State, call: Call, apply: Callable[[Step, State], Applied] | None = None
) -> Applied:
    """Apply the steps in turn, and add up their log-determinants."""
    total = None
    if call.logdet:
        x = state.values[0]
        total = x.new_zeros(x.shape[:1] if x.dim() > 1 else (), dtype=torch.promote_types(x.dtype, torch.float32))
    for step in steps:
        try:
            state, logdet = apply(step, state) if apply else step.apply(state)
        except Exception as error:
            locate(error, f"This happened in {step.place}.", in_message=is_transformed())
            raise
        if total is not None and logdet is not None:
            if logdet.shape not in (total.shape, ()):
                raise InputError(
                    f"The logdet of {step.where} has shape {tuple(logdet.shape)}, not {tuple(total.shape)}.",
                    "Return one value for each sample, or one scalar that holds for each.",
                    layer=call.layer,
                    block=step.block,
                )
            total = total + logdet
    return state, total
