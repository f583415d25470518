"""The model runs on copies of its buffers, so that the caller's running statistics never move."""

from collections.abc import Iterable
from typing import Self

from torch import Tensor, nn


class ScratchBuffers:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._originals = [(module._buffers, dict(module._buffers)) for module in modules if module._buffers]

    def __enter__(self) -> Self:
        self.reset()
        return self

    def reset(self) -> None:
        """Give the model new copies of the caller's values. Buffers that were one tensor stay one."""
        copies: dict[int, Tensor] = {}
        for slots, originals in self._originals:
            for name, buffer in originals.items():
                if buffer is not None and not buffer.requires_grad and not nn.parameter.is_lazy(buffer):
                    if id(buffer) not in copies:
                        copies[id(buffer)] = buffer.clone()
                    slots[name] = copies[id(buffer)]

    def __exit__(self, *_: object) -> None:
        for slots, originals in self._originals:
            slots.update(originals)
