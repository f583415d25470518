"""Dropout masks for a block whose `inverse` calls its parts in another order than its `forward`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from gradserve_layers._replay import RandomState


class Draws:
    """The random state at each call of each of a block's submodules."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._device = device
        # A part with an `inverse` of its own is not called the same way in both directions, but its parts are.
        self._parts = [
            it for it in block.modules() if not hasattr(it, "inverse") and not isinstance(it, torch.jit.ScriptModule)
        ]
        self._states: dict[nn.Module, list[RandomState]] = defaultdict(list)

    @contextmanager
    def noted(self) -> Iterator[None]:
        last = RandomState(self._device)

        def enter(part: nn.Module) -> None:
            nonlocal last
            if not (now := RandomState(self._device)).same_as(last):
                last = now
            self._states[part].append(last)

        with self._hooked(enter, lambda _: None):
            yield

    @contextmanager
    def replayed_in_reverse(self) -> Iterator[None]:
        """Each outermost call starts where that part's latest unmatched call did. Inside it the order is the same."""
        states, depth = {part: list(it) for part, it in self._states.items()}, 0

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
                before = part.register_forward_pre_hook(lambda it, _: enter(it) if it in own else None, prepend=True)
                after = part.register_forward_hook(lambda it, *_: leave(it) if it in own else None)
                stack.enter_context(before)
                stack.enter_context(after)
            yield
