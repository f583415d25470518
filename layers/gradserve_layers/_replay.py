"""What makes a module give the same output a second time: its random numbers, and autocast."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


class RandomState:
    """The generators that a computation on `device` draws from, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states = [torch.get_rng_state()]
        # The CPU has no generator but the one above, and some stand-in devices have none of their own.
        self._module = getattr(torch, device.type, None) if device.type != "cpu" else None
        if self._module is not None and hasattr(self._module, "get_rng_state"):
            self._states.append(self._module.get_rng_state(device))

    def same_as(self, other: "RandomState") -> bool:
        """Whether nothing was drawn between the two."""
        return all(map(torch.equal, self._states, other._states))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        if self._module is not None and len(self._states) > 1:
            self._module.set_rng_state(self._states[1], self._device)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from this state inside the block, and go on afterwards as if nothing had been drawn."""
        now = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            now.restore()


class AutocastState:
    """Autocast as it is now, for a backward pass, which runs outside the caller's `with` block."""

    def __init__(self, device: torch.device) -> None:
        self._settings = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device.type}
            if torch.amp.is_autocast_available(kind)
        }

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """With no cache: a weight that was cast under `no_grad` would stay cut off from the graph."""
        with ExitStack() as stack:
            for kind, (dtype, enabled) in self._settings.items():
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield
