"""Each batch draws the same random numbers every time, and the caller's generators are left as they were."""

import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch


def reseed(device: torch.device | None, seed: int, index: int) -> None:
    """Start the stream of batch `index`. Unlike `torch.manual_seed`, this touches no device but the one in use."""
    # Hashed, so that seed 1's batch 0 is not seed 0's batch 1, and since the CPU's generator reads only 32 bits.
    mixed = int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest(), "little") >> 1
    torch.default_generator.manual_seed(mixed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[
            torch.cuda.current_device() if device.index is None else device.index
        ].manual_seed(mixed)
    elif device is not None and device.type == "mps":
        torch.mps.manual_seed(mixed)
    # Layer drop and mixup are often written with these two.
    random.seed(mixed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(mixed % 2**32)


def torch_generators(device: torch.device | None) -> list[list[int]]:
    """Their states, to compare."""
    states = [torch.get_rng_state()]
    if device is not None and device.type in ("cuda", "mps"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [state.tolist() for state in states]


@contextmanager
def generators_kept(device: torch.device | None) -> Iterator[None]:
    rewind = generator_rewind(device)
    try:
        yield
    finally:
        rewind()


def generator_rewind(device: torch.device | None) -> Callable[[], None]:
    """A function that puts the global generators back as they are now."""
    accelerator = torch.get_device_module(device) if device is not None and device.type in ("cuda", "mps") else None
    numpy_random = sys.modules.get("numpy.random")
    cpu_state, python_state = torch.get_rng_state(), random.getstate()
    device_state = accelerator and accelerator.get_rng_state(device)
    numpy_state = numpy_random and numpy_random.get_state(legacy=False)

    def rewind() -> None:
        torch.set_rng_state(cpu_state)
        random.setstate(python_state)
        if accelerator:
            accelerator.set_rng_state(device_state, device)
        if numpy_random:
            _set_numpy_state(numpy_random, numpy_state)

    return rewind


def keep_loader_generators(undo: ExitStack, loader: object) -> None:
    """A DataLoader with a generator of its own would otherwise shuffle anew in every pass."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    for owner in (loader, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            undo.callback(generator.set_state, generator.get_state())


def _set_numpy_state(numpy_random: ModuleType, state: Any) -> None:
    if state["bit_generator"] == "MT19937":  # NumPy reads the 624 words one by one, far faster from a list
        state = {**state, "state": {**state["state"], "key": state["state"]["key"].tolist()}}
    numpy_random.set_state(state)
