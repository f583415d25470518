"""The model runs on copies of its buffers, so that the caller's running statistics never move."""

from collections.abc import Iterable
from typing import Self

from torch import Tensor, nn


class ScratchBuffers:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        owners = [module for module in modules if module._buffers]
        self._originals = [(module._buffers, dict(module._buffers)) for module in owners]
        # A number may describe a buffer, as the length of a cache does, so the two go back together.
        self._numbers = [(vars(module), _numbers_of(module)) for module in owners]

    def __enter__(self) -> Self:
        self.reset()
        return self

    def __exit__(self, *_: object) -> None:
        self._restore()

    def reset(self) -> None:
        """Give the model new copies of the caller's values. Buffers that were one tensor stay one."""
        self._restore()
        copies: dict[int, Tensor] = {}
        for slots, originals in self._originals:
            for name, buffer in originals.items():
                if buffer is not None and not buffer.requires_grad and not nn.parameter.is_lazy(buffer):
                    if id(buffer) not in copies:
                        copies[id(buffer)] = buffer.clone()
                    slots[name] = copies[id(buffer)]

    def _restore(self) -> None:
        for slots, originals in self._originals:
            for name, buffer in originals.items():
                slots[name] = buffer
        for attributes, numbers in self._numbers:
            attributes.update(numbers)


def _numbers_of(module: nn.Module) -> dict[str, float]:
    return {name: value for name, value in vars(module).items() if type(value) in (int, float, bool)}
