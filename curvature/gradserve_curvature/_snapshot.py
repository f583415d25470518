"""What a graph was built from, to tell whether it still stands for the model and the data."""

from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gradserve_curvature._data_loss import DataLoss
from gradserve_curvature._torch_internals import (
    buffer_table,
    child_table,
    forward_hooks,
    forward_pre_hooks,
    parameter_table,
    version_of,
)
from gradserve_curvature._trees import Tree, leaves, map_leaves

_SETTINGS = frozenset({bool, int, float, str})
_PLUMBING = frozenset({dict, OrderedDict, set, tuple, type(None)})  # most of a module, and slow to ask isinstance about


class Snapshot:
    """Holds a copy of the weights and buffers, since a write through `.data` leaves no mark but the values."""

    def __init__(self, of: DataLoss) -> None:
        self._of = of
        self._words = [part for it in _storages(of) for part in _as_words(it)]
        self._copies = [it.clone() for it in _joined(self._words)]
        self.note_outline()

    @staticmethod
    def bytes_for(of: DataLoss) -> int:
        return sum(it.nbytes() for it in _storages(of))

    def note_outline(self) -> None:
        """Accept what the forward passes did to the modules' attributes, such as counting their calls."""
        self._held, self._outline = _outline(self._of)  # held, so that no id is used again

    def is_current(self) -> bool:
        return _outline(self._of)[1] == self._outline and all(map(torch.equal, _joined(self._words), self._copies))


def weights_of(of: DataLoss) -> list[Tensor]:
    tensors = (
        it for module in _modules(of) for it in (*parameter_table(module).values(), *buffer_table(module).values())
    )
    return [it for it in tensors if it is not None and not nn.parameter.is_lazy(it)]


def versions(tensors: list[Tensor]) -> list[int]:
    return [0 if nn.parameter.is_lazy(it) or it.is_inference() else version_of(it) for it in tensors]


def fingerprint(sent: Tree) -> str:
    """Of a batch's values, and their order."""

    def digest(_: str, tensor: Tensor) -> Tree:
        values = tensor.detach().to_dense().cpu().flatten()
        values = (torch.view_as_real(values).flatten() if values.is_complex() else values).double().nan_to_num(1, 2, 3)
        return tensor.shape, float(values @ torch.linspace(1, 2, len(values), dtype=values.dtype, device="cpu").sqrt())

    return repr(map_leaves(digest, sent))


def _modules(of: DataLoss) -> list[nn.Module]:
    found, seen = list(of.modules), set(of.modules)
    for module in found:
        for child in child_table(module).values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def _outline(of: DataLoss) -> tuple[list[object], list[object]]:
    """The modules and tensors; and their identities, versions, modes and other plain settings."""
    modules = _modules(of)
    tensors: list[Tensor] = []
    outline: list[object] = [of.seed, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")]
    for module in modules:
        outline += [id(module), module.training, *forward_hooks(module), *forward_pre_hooks(module)]
        for value in (*vars(module).values(), *parameter_table(module).values(), *buffer_table(module).values()):
            if type(value) in _SETTINGS:
                outline.append(value)
            elif type(value) not in _PLUMBING and isinstance(value, Tensor):
                tensors.append(value)
    outline += [_address(it) for it in tensors]
    if isinstance(of.batches, list | tuple):
        tensors += [it for _, it in leaves(of.batches)]
    return [*modules, *tensors], [*outline, *map(id, tensors), *versions(tensors)]


def _address(tensor: Tensor) -> object:
    try:
        return tensor.data_ptr(), tensor.stride()
    except (RuntimeError, ValueError):  # sparse or lazy
        return None


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not nn.parameter.is_lazy(tensor)


def _storages(of: DataLoss) -> list[torch.UntypedStorage]:
    storages = (it.untyped_storage() for it in weights_of(of) if _has_storage(it))
    return list({(it.device, it.data_ptr()): it for it in storages}.values())


def _as_words(storage: torch.UntypedStorage) -> Iterator[Tensor]:
    """As integers, in which NaN equals NaN, and which compare eight bytes at a time."""
    raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    whole = len(raw) - len(raw) % 8
    if whole:
        yield raw[:whole].view(torch.int64)
    if whole < len(raw):
        yield raw[whole:]


def _joined(words: list[Tensor]) -> Iterator[Tensor]:
    """On an accelerator each comparison waits for the device, so small tensors are compared as one."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for it in words:
        if it.is_cpu or len(it) > 1 << 20:
            yield it
        else:
            groups.setdefault((it.device, it.dtype), []).append(it)
    yield from map(torch.cat, groups.values())
