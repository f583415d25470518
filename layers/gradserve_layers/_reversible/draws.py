"""Random numbers for a block that does not draw them in the same order when it runs again."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import nn

from gradserve_layers._replay import RandomState
from gradserve_layers._reversible.read_only import is_stock


class Draws:
    """The random state at each call of each of a block's submodules."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._device = device
        self._host = not all(is_stock(part) for part in block.modules() if part is not block)
        # A part with an `inverse` of its own is not called the same way in both directions, but its parts are.
        self._parts = [
            module
            for module in block.modules()
            if not hasattr(module, "inverse") and not isinstance(module, torch.jit.ScriptModule)
        ]
        self._states: dict[nn.Module, list[RandomState]] = defaultdict(list)

    @contextmanager
    def noted(self) -> Iterator[None]:
        last = RandomState(self._device, host=self._host)

        def enter(part: nn.Module) -> None:
            nonlocal last
            if not (now := RandomState(self._device, host=self._host)).same_as(last):
                last = now
            self._states[part].append(last)

        with self._hooked(enter, lambda _: None):
            yield

    @contextmanager
    def replayed_in_reverse(self) -> Iterator[None]:
        """Each outermost call starts where that part's latest unmatched call did. Inside it the order is the same."""
        states, depth = {part: list(states) for part, states in self._states.items()}, 0

        def enter(part: nn.Module) -> None:
            nonlocal depth
            if depth == 0 and states.get(part):
                states[part].pop().restore()
            depth += 1

        def leave(_: nn.Module) -> None:
            nonlocal depth
            depth -= 1

        with self._hooked(enter, leave):
            yield

    @contextmanager
    def _hooked(self, enter: Callable[[nn.Module], None], leave: Callable[[nn.Module], None]) -> Iterator[None]:
        # DataParallel's replicas share their hooks, so a hook may be called for another thread's module.
        own = set(self._parts)
        with ExitStack() as stack:
            for part in self._parts:
                before = part.register_forward_pre_hook(
                    lambda called, _: enter(called) if called in own else None, prepend=True
                )
                after = part.register_forward_hook(lambda called, *_: leave(called) if called in own else None)
                stack.enter_context(before)
                stack.enter_context(after)
            yield


class LazyDraws:
    """A lazy layer draws its weights at its first call only, so a replay has to jump over those numbers."""

    def __init__(self, layers: list[nn.Module], device: torch.device) -> None:
        self._layers, self._device = layers, device
        self._states: dict[nn.Module, RandomState] = {}

    def noted(self) -> AbstractContextManager[None]:
        return self._at_first_calls(lambda layer: self._states.setdefault(layer, RandomState(self._device)))

    def skipped(self) -> AbstractContextManager[None]:
        return self._at_first_calls(lambda layer: self._states[layer].restore() if layer in self._states else None)

    @contextmanager
    def _at_first_calls(self, act: Callable[[nn.Module], object]) -> Iterator[None]:
        waiting = set(self._layers)

        def enter(layer: nn.Module, _: object) -> None:
            if layer in waiting:
                waiting.remove(layer)
                act(layer)

        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.register_forward_pre_hook(enter))
            yield
