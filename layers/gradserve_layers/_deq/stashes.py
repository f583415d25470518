"""What a cell keeps of an evaluation: an auxiliary loss, say, or an injection that it computes only once.

The first evaluation has a graph, so that whatever the cell caches can learn. It also shows whether the cell keeps
anything that depends on z: if so, that graph outlives the evaluation.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_layers._deq.refusals import no_forward_mode
from gradserve_layers._errors import InputError
from gradserve_layers._torch_internals import pytree, version_of


class FirstState:
    """The starting point, as a graph's beginning at which no gradient of the caller's may arrive."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = weakref.ref(layer)
        self._guard: Callable[[], _Guard | None] = lambda: None

    def of(self, z: Sequence[Tensor], beside: Iterable[object]) -> Sequence[Tensor]:
        """A backward pass visits only what leads to its inputs, so the state is made to depend on those `beside` it."""
        guard = _Guard(self._layer)
        self._guard = weakref.ref(guard)
        anchors = [z[0].new_empty(0).requires_grad_(), *filter(_has_graph, beside)]
        state: Sequence[Tensor] = _Guarded.apply(guard, z, *anchors)  # type: ignore[no-untyped-call]
        return state

    def is_kept(self) -> bool:
        """Ask once the evaluation's arguments and outputs are gone."""
        if (guard := self._guard()) is not None:
            guard.is_armed = True
        return guard is not None


class _Guard:
    is_armed = False  # before, the cell itself may take a derivative

    def __init__(self, layer: Callable[[], nn.Module | None]) -> None:
        self.layer = layer


class _Guarded(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, guard: _Guard, z: Sequence[Tensor], *anchors: Tensor) -> tuple[Tensor, ...]:
        ctx.guard = guard
        ctx.set_materialize_grads(False)
        return tuple(part.detach() for part in z)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[None, ...]:
        if ctx.guard.is_armed and any(cotangent is not None for cotangent in cotangents):
            raise InputError(
                "The loss depends on a tensor that the DEQ's cell kept from its first evaluation, at `z0`.",
                "The cell runs many times in a call, and only the last is at the fixed point. Let each evaluation "
                "replace what the one before it kept, or use the last entry of the list.",
                layer=ctx.guard.layer(),
            )
        return (None,) * len(ctx.needs_input_grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise no_forward_mode(ctx.guard.layer())


class Tallies:
    """Lists and sums in a module's attributes, to which each evaluation adds a loss. Only the last may count."""

    def __init__(self) -> None:
        self._before: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._lengths: list[tuple[list[Any], int]] = []
        self._rollbacks: list[Callable[[], None]] = []

    def add(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            self._before.append((vars(module), vars(module).copy()))
            self._lengths += [(entries, len(entries)) for entries in vars(module).values() if type(entries) is list]

    def note_first(self) -> None:
        for attributes, before in self._before:
            for name, value in attributes.items():
                if name in before and value is not before[name] and _has_graph(value):
                    first = weakref.ref(value), version_of(value)
                    self._rollbacks.append(partial(_put_back, attributes, name, before[name], *first))
        for entries, length in self._lengths:
            if len(entries) > length and any(map(_has_graph, pytree.tree_leaves(entries[length:]))):
                self._rollbacks.append(partial(_cut_back, entries, length, len(entries)))
        self._before, self._lengths = [], []

    def roll_back(self) -> None:
        """What is still as the first evaluation left it is a cache, and stays."""
        for rollback in self._rollbacks:
            rollback()


def _put_back(attributes: dict[str, Any], name: str, before: object, first: Callable[[], object], version: int) -> None:
    now = attributes.get(name)
    if isinstance(now, Tensor) and (now is not first() or version_of(now) != version):
        attributes[name] = before


def _cut_back(entries: list[Any], length: int, after_first: int) -> None:
    if len(entries) > after_first:
        del entries[length:]


def _has_graph(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not nn.parameter.is_lazy(value)
