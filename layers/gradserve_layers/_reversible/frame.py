"""One applied step: what it takes to run it again, and for a moment the tensors that autograd saved in it."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from gradserve_layers._errors import InputError, InversionError
from gradserve_layers._replay import RandomState
from gradserve_layers._reversible.draws import Draws
from gradserve_layers._reversible.snapshot import Snapshot, version
from gradserve_layers._reversible.steps import Applied, State, Step, WholeBlock


class Frame:
    __slots__ = ("_draws", "_inputs", "_random", "_signature", "_snapshot", "saved", "step")

    def __init__(self, step: Step, state: State) -> None:
        self.step = step
        self.saved: list[tuple[Tensor, int]] | None = []
        self._random: RandomState | None = None
        self._inputs = [(it.shape, it.dtype, it.requires_grad) for it in state.values]
        self._snapshot = None if step.module is None else Snapshot(step.module)
        self._signature = 0
        self._draws = Draws(step.module, state.values[0].device) if isinstance(step, WholeBlock) else None

    def apply(self, state: State) -> Applied:
        if self._draws is None:
            return self.step.apply(state)
        with self._draws.noted():
            return self.step.apply(state)

    def close(self, random: RandomState | None) -> None:
        """The step has been applied, and has drawn from `random` or not at all: forget its activations."""
        self._random = random
        if random is None:
            self._draws = None
        if self._snapshot is not None:
            self._snapshot.complete()
        self._signature, self.saved = self._saved_signature(), None

    def save(self, tensor: Tensor) -> int:
        assert self.saved is not None
        # With its history, a tensor would close a cycle through the graph that Python cannot collect.
        self.saved.append((tensor if tensor.is_leaf else tensor.detach(), version(tensor)))
        return len(self.saved) - 1

    def load(self, index: int) -> Tensor:
        assert self.saved is not None
        tensor, then = self.saved[index]
        if version(tensor) != then:  # autograd leaves this check to whoever packs its tensors
            raise InputError(
                f"An inplace operation in {self.step.where} overwrote a tensor of shape {tuple(tensor.shape)} "
                "that its gradient needs.",
                "Use the out-of-place form of that operation.",
                layer=self.step.call.layer,
                block=self.step.block,
            )
        return tensor

    def undo(self, state: State) -> State:
        """The step's input from its output. Its activations are then in `saved`."""
        step = self.step
        if self._snapshot is not None and (name := self._snapshot.changed()):
            raise changed_since_forward(f"`{name}` in {step.where}", step)
        self.saved = []
        values, counts = step.undo(state, self)
        if self._saved_signature() != self._signature:
            raise InversionError(
                f"When it was run again for the backward pass, {step.where} did other operations than the first time.",
                "Its control flow and shapes must not depend on rounding, or on anything that changes between the "
                "forward and the backward pass.",
                layer=step.call.layer,
                block=step.block,
                error=math.inf,
                tol=step.call.tol,
            )
        pairs = zip(values, self._inputs, strict=True)
        return State(tuple([it if it.dtype == dtype else it.to(dtype) for it, (_, dtype, _) in pairs]), counts)

    def as_input(self, x: Tensor, index: int) -> Tensor:
        shape, dtype, requires_grad = self._inputs[index]
        if x.shape != shape and isinstance(self.step, WholeBlock):
            raise self.step.wrong_inverse(math.inf)
        return (x if x.dtype == dtype else x.to(dtype)).detach().requires_grad_(requires_grad)

    @contextmanager
    def quietly(self) -> Iterator[None]:
        with self._module_state(), self._random_state():
            yield

    @contextmanager
    def inverting(self) -> Iterator[None]:
        with self.quietly(), nullcontext() if self._draws is None else self._draws.replayed_in_reverse():
            yield

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._module_state(), self._random_state(), torch.enable_grad(), saved_tensors_hooks(self.save, self.load):
            yield

    def _module_state(self) -> AbstractContextManager[None]:
        return nullcontext() if self._snapshot is None else self._snapshot.restored()

    def _random_state(self) -> AbstractContextManager[None]:
        return nullcontext() if self._random is None else self._random.replayed()

    def _saved_signature(self) -> int:
        return hash(tuple([(tensor.shape, tensor.dtype) for tensor, _ in self.saved or ()]))


def changed_since_forward(what: str, step: Step) -> InputError:
    return InputError(
        f"{what} was changed by an inplace operation after the forward pass, so the activations cannot be rebuilt.",
        "Call backward before the optimizer's step, or change a copy.",
        layer=step.call.layer,
        block=step.block,
    )
