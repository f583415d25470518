"""The model runs on copies of its buffers, so that the caller's running statistics never move.

Parameters that it writes to are put back with them.
"""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, UntypedStorage, nn

from gradserve_curvature._errors import ModelError
from gradserve_curvature._model_state.written_weights import WrittenWeights
from gradserve_curvature._torch_internals import buffer_table, has_storage


class ScratchBuffers:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = list(modules)
        owners = [module for module in modules if buffer_table(module)]
        self._originals = [(buffer_table(module), dict(buffer_table(module))) for module in owners]
        self._shared = self._add_views(modules) if owners else set()
        # A number may describe a buffer, as the length of a cache does, so the two go back together.
        self._numbers = [(vars(module), _numbers_of(module)) for module in owners]
        self._weights = WrittenWeights(modules)

    @property
    def weights_were_written(self) -> bool:
        return self._weights.any_changed

    def __enter__(self) -> Self:
        self._copy()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if (refusal := self._restore()) is not None and failure is None:
            raise refusal

    def reset(self) -> None:
        """Give the model new copies of the caller's values. Buffers that shared memory go on sharing it."""
        if (refusal := self._restore()) is not None:
            raise refusal
        self._copy()

    def _copy(self) -> None:
        copies: dict[int, Tensor] = {}
        storages: dict[int, UntypedStorage] = {}
        for slots, originals in self._originals:
            for name, buffer in originals.items():
                if buffer is not None and _is_state(buffer):
                    if id(buffer) not in copies:
                        is_shared = self._shared and _address(buffer) in self._shared
                        copies[id(buffer)] = _view_of_copy(buffer, storages) if is_shared else buffer.clone()
                    slots[name] = copies[id(buffer)]

    def _add_views(self, modules: list[nn.Module]) -> set[int]:
        """An attribute that views a buffer must follow its copy. Returns the storages that several tensors view."""
        viewers: dict[int, set[int]] = {}
        for _, originals in self._originals:
            for buffer in originals.values():
                if address := _address(buffer):
                    viewers.setdefault(address, set()).add(id(buffer))
        for attributes in map(vars, modules):
            if views := {name: value for name, value in attributes.items() if _address(value) in viewers}:
                self._originals.append((attributes, dict(views)))
                for view in views.values():
                    viewers[_address(view)].add(id(view))
        return {address for address, tensors in viewers.items() if len(tensors) > 1}

    def _restore(self) -> ModelError | None:
        refusal = self._weights.restore({id(slots): originals for slots, originals in self._originals})
        for slots, originals in self._originals:
            for name, buffer in originals.items():
                slots[name] = buffer
        for attributes, numbers in self._numbers:
            attributes.update(numbers)
        return refusal


def _is_state(tensor: Tensor) -> bool:
    return not tensor.requires_grad and not nn.parameter.is_lazy(tensor)


def _address(tensor: object) -> int:
    """Of its storage; 0 if it has none that could be shared."""
    if (
        type(tensor) is not Tensor
        or tensor.layout is not torch.strided
        or tensor.device.type in ("meta", "lazy", "xla")
    ):
        return 0
    return tensor.untyped_storage().data_ptr() if has_storage(tensor) else 0


def _view_of_copy(tensor: Tensor, storages: dict[int, UntypedStorage]) -> Tensor:
    address = _address(tensor)
    if address not in storages:
        storages[address] = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storages[address], tensor.storage_offset(), tensor.shape, tensor.stride())


def _numbers_of(module: nn.Module) -> dict[str, float]:
    return {name: value for name, value in vars(module).items() if type(value) in (int, float, bool)}
