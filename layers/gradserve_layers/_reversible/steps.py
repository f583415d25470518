"""A reversible network as a flat list of steps, each of which can be applied and undone.

Consecutive couplings share one split, so the two streams are joined only where a block needs the whole tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from gradserve_layers._errors import InputError, InversionError
from gradserve_layers._reversible.accuracy import default_tolerance, relative_error


class State(NamedTuple):
    """The whole tensor or its two halves, and with `exact=True` the same in fixed point."""

    values: tuple[Tensor, ...]
    counts: tuple[Tensor, ...] = ()


Applied = tuple[State, Tensor | None]


class Call:
    """What the steps of one call share."""

    def __init__(
        self,
        layer: nn.Module,
        x: Tensor,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        inverse: bool,
        logdet: bool,
        tol: float | None = None,
    ) -> None:
        if not isinstance(x, Tensor):
            raise InputError(
                f"{type(layer).__name__} takes one tensor, and got a {type(x).__name__}.",
                "Join the parts with torch.cat, or pass those that stay unchanged as extra arguments.",
                layer=layer,
            )
        self.layer, self.args, self.kwargs, self.inverse, self.logdet = layer, args, kwargs, inverse, logdet
        self.tol = default_tolerance(x) if tol is None else tol
        self._channels_last = x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous()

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


@dataclass(slots=True)
class Split(Step):
    dim: int

    def apply(self, state: State) -> tuple[State, None]:
        (x,) = state.values
        if not -x.dim() <= self.dim < x.dim() or x.shape[self.dim] < 2:
            raise InputError(
                f"A tensor of shape {tuple(x.shape)} cannot be split in two along dim={self.dim}, in {self.where}.",
                "Give the coupling the `dim` of the features, of which there must be at least two.",
                layer=self.call.layer,
                block=self.block,
            )
        return halves(state, self.dim), None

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
    return State(*(parts[0].tensor_split(2, dim) for parts in state if parts))


def whole(state: State, dim: int) -> State:
    return State(*((torch.cat(parts, dim),) for parts in state if parts))


@dataclass(slots=True)
class WholeBlock(Step):
    """Any module with `inverse`. Its insides are unknown, so undoing it takes one call in each direction."""

    module: nn.Module

    def apply(self, state: State) -> Applied:
        y, logdet = self._evaluate(state.values[0], self.call.inverse, self.call.logdet)
        return State((y,)), logdet

    def undo(self, state: State, replay: Replay) -> State:
        (y,) = state.values
        with replay.inverting():
            x, _ = self._evaluate(y, not self.call.inverse, False)
        with replay.recording():
            again, _ = self._evaluate(replay.as_input(x, 0), self.call.inverse, self.call.logdet)
        # Checked here, because two wrong inverses can cancel before the network's input is reached.
        if (error := relative_error(again, y)) > self.call.tol:
            raise self.wrong_inverse(error)
        return State((x,))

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

    def _evaluate(self, x: Tensor, inverse: bool, logdet: bool) -> tuple[Tensor, Tensor | None]:
        call = self.call
        direction: Any = self.module.inverse if inverse else self.module
        result = direction(call.hand_over(x), *call.args, **call.kwargs, **({"logdet": True} if logdet else {}))
        if logdet and is_pair(result):
            return result[0], result[1]
        if not logdet and isinstance(result, Tensor):
            return result, None
        raise InputError(
            f"The `{'inverse' if inverse else 'forward'}` of {self.where} returned a {type(result).__name__}.",
            "A block returns one tensor, or `(output, logdet)` when it is called with logdet=True.",
            layer=call.layer,
            block=self.block,
        )


def is_pair(result: object) -> bool:
    return isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(it, Tensor) for it in result)


def run(
    steps: Iterable[Step], state: State, call: Call, apply: Callable[[Step, State], Applied] | None = None
) -> Applied:
    """Apply the steps in turn, and add up their log-determinants."""
    total = None
    if call.logdet:
        (x,) = state.values
        total = x.new_zeros(x.shape[:1] if x.dim() > 1 else (), dtype=torch.promote_types(x.dtype, torch.float32))
    for step in steps:
        state, logdet = apply(step, state) if apply else step.apply(state)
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
