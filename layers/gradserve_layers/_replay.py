"""What makes a module give the same output a second time: its random numbers, and autocast."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


class HostRandomState:
    """The global generators of Python and, if it is loaded, of NumPy."""

    def __init__(self) -> None:
        self._python = random.getstate()
        numpy = sys.modules.get("numpy.random")
        self._numpy = None if numpy is None else numpy.get_state(legacy=False)

    def same_as(self, other: "HostRandomState") -> bool:
        return self._python == other._python and _comparable(self._numpy) == _comparable(other._numpy)

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return [_comparable(part) for part in state.values()]
    return state.tobytes() if hasattr(state, "tobytes") else state


class RandomState:
    """The generators that a computation on `device` draws from, as they are now. With `host`, Python's and NumPy's."""

    def __init__(self, device: torch.device, *, host: bool = False) -> None:
        self._device, self.host = device, HostRandomState() if host else None
        self._states = [torch.get_rng_state()]
        # The CPU has no generator but the one above, and some stand-in devices have none of their own.
        self._module = getattr(torch, device.type, None) if device.type != "cpu" else None
        if self._module is not None and hasattr(self._module, "get_rng_state"):
            self._states.append(self._module.get_rng_state(device))

    def same_as(self, other: "RandomState") -> bool:
        """Whether nothing was drawn between the two."""
        if self.host is not None and other.host is not None and not self.host.same_as(other.host):
            return False
        return all(map(torch.equal, self._states, other._states))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        if self.host is not None:
            self.host.restore()
        if self._module is not None and len(self._states) > 1:
            self._module.set_rng_state(self._states[1], self._device)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from this state inside the block, and go on afterwards as if nothing had been drawn."""
        now = RandomState(self._device, host=self.host is not None)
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
