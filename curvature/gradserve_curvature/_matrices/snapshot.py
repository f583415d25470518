"""What a graph was built from, to tell whether it still stands for the model and the data."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle

from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._model_state.reachable import Reachable
from gradserve_curvature._tensors.trees import Tree, leaves, map_leaves
from gradserve_curvature._torch_internals import buffer_table, child_table, parameter_table, version_of

# Tensors and arrays other than the weights are compared by value too, the smallest first, up to this much in all.
_MOST_OTHER_BYTES = 2**17
# The larger tensors are compared by their sums: all of a list of batches, and so much of the rest.
_MOST_SUMMED_OTHER_BYTES = 2**24
_SUMMED_FROM_BYTES, _SUMMED_WIDTH = 2**16, 512


class Snapshot:
    """Holds a copy of the weights and buffers, since a write through `.data` leaves no mark but the values.

    Of a large one that is frozen, it holds only the sums of its rows and of its columns.
    """

    def __init__(self, of: DataLoss) -> None:
        self._of = of
        copied, summed = _copied_and_summed(of)
        self._words, self._summed = (
            [part for storage in some for part in _as_words(storage)] for some in (copied, summed)
        )
        self._copies = [words.clone() for words in _joined(self._words)]
        self._sums = list(_joined([*map(_sums, self._summed)]))
        self._note_state()

    @staticmethod
    def bytes_for(of: DataLoss) -> int:
        return sum(storage.nbytes() for storage in _copied_and_summed(of)[0])

    def accept_changes(self) -> None:
        """Those that the forward passes made to the modules' attributes, such as counting their calls."""
        if not self._state_holds():
            self._note_state()

    def is_current(self) -> bool:
        if not (self._state_holds() and all(map(torch.equal, _joined(self._words), self._copies))):
            return False
        return all(map(torch.equal, _joined([*map(_sums, self._summed)]), self._sums))

    def _note_state(self) -> None:
        of = self._of
        is_listed = isinstance(of.batches, list | tuple)
        apart = [of.arguments, *([] if is_listed or isinstance(of.batches, DataLoader | Dataset) else [of.batches])]
        self._state = Reachable([*_modules(of), *_hook_tables(of), vars(of)], apart)
        batches = [tensor for _, tensor in leaves(of.batches)] if is_listed else []  # all, however many
        self._tensors = list({id(tensor): tensor for tensor in (*self._state.tensors, *batches)}.values())
        weights = _storages(weights_of(of))
        others = [storage for key, storage in _storages(self._tensors).items() if key not in weights]
        copied = _smallest(others, torch.UntypedStorage.nbytes, _MOST_OTHER_BYTES)
        self._other_words = [part for storage in copied for part in _as_words(storage)]
        self._other_copies = [words.clone() for words in _joined(self._other_words)]
        known = weights.keys() | {(storage.device, storage.data_ptr()) for storage in copied}
        large = [tensor for tensor in self._tensors if _storages([tensor]).keys() - known]
        of_batches = set(map(id, batches))
        rest = _smallest([x for x in large if id(x) not in of_batches], _span_bytes, _MOST_SUMMED_OTHER_BYTES)
        summed = [*(tensor for tensor in large if id(tensor) in of_batches), *rest]
        self._other_summed = list(_covered_words(summed))
        self._other_sums = list(_joined([*map(_sums, self._other_summed)]))
        self._arrays = _smallest(self._state.arrays, lambda array: array.nbytes, _MOST_OTHER_BYTES)
        self._scripted = [module for module in _modules(of) if isinstance(module, torch.jit.ScriptModule)]
        self._outline = self._present_outline()

    def _state_holds(self) -> bool:
        if not self._state.is_as_it_was() or self._present_outline() != self._outline:
            return False
        if not all(map(torch.equal, _joined(self._other_words), self._other_copies)):
            return False
        return all(map(torch.equal, _joined([*map(_sums, self._other_summed)]), self._other_sums))

    def _present_outline(self) -> list[object]:
        autocasts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
        marks = [*map(_address, self._tensors), *versions(self._tensors)]
        for module in self._scripted:  # whose state is not Python's
            marks += [module.training, *map(_address, (*module.parameters(False), *module.buffers(False)))]
        return [torch.get_default_dtype(), *autocasts, *marks, *(array.tobytes() for array in self._arrays)]


def weights_of(of: DataLoss) -> list[Tensor]:
    tensors = (
        tensor
        for module in _modules(of)
        for tensor in (*parameter_table(module).values(), *buffer_table(module).values())
    )
    return [tensor for tensor in tensors if tensor is not None and not nn.parameter.is_lazy(tensor)]


def versions(tensors: list[Tensor]) -> list[int]:
    return [0 if nn.parameter.is_lazy(tensor) or tensor.is_inference() else version_of(tensor) for tensor in tensors]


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


def _hook_tables(of: DataLoss) -> list[object]:
    """Those of all modules at once, and of the chosen parameters. A handle is torch's public way to one."""
    registers: list[Callable[[Any], RemovableHandle]] = [
        nn.modules.module.register_module_forward_hook,
        nn.modules.module.register_module_forward_pre_hook,
        *(parameter.register_hook for parameter in of.parameters.values() if parameter.requires_grad),
    ]
    tables: list[object] = []
    for register in registers:
        with register(lambda *_: None) as handle:
            tables.append(handle.hooks_dict_ref())
    return tables


def _smallest(items: list[Any], bytes_of: Callable[[Any], int], room: int) -> list[Any]:
    return [item for item in sorted(items, key=bytes_of) if (room := room - bytes_of(item)) >= 0]


def _address(tensor: Tensor) -> object:
    try:
        return tensor.data_ptr(), tensor.stride()
    except (RuntimeError, ValueError):  # sparse or lazy
        return None


def _storages(tensors: list[Tensor]) -> dict[object, torch.UntypedStorage]:
    dense = (x for x in tensors if _address(x) is not None and x.layout is torch.strided and not x.is_meta)
    storages = (tensor.untyped_storage() for tensor in dense if tensor.data_ptr())
    return {(storage.device, storage.data_ptr()): storage for storage in storages}


def _copied_and_summed(of: DataLoss) -> tuple[list[torch.UntypedStorage], list[torch.UntypedStorage]]:
    chosen, copied, summed = _storages(list(of.parameters.values())), [], []
    for key, storage in _storages(weights_of(of)).items():
        if key in chosen or storage.nbytes() < _SUMMED_FROM_BYTES:
            copied.append(storage)
        else:
            summed.append(storage)
    return copied, summed


def _sums(words: Tensor) -> Tensor:
    """Sums of integers are exact. Taken both ways, they also show values that have changed places."""
    whole = len(words) - len(words) % _SUMMED_WIDTH
    table = words[:whole].view(-1, _SUMMED_WIDTH)
    return torch.cat([table.sum(0), table.sum(1), words[whole:].long()])


def _span_bytes(tensor: Tensor) -> int:
    """From its first entry to its last. A batch may be a small view of a large data set."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _covered_words(tensors: list[Tensor]) -> Iterator[Tensor]:
    """Each once, though the spans of batches such as `tokens[:, i : i + n]` overlap."""
    done: dict[object, int] = {}  # by storage, how far
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        ((key, storage),) = _storages([tensor]).items()
        first = int(tensor.storage_offset()) * tensor.element_size()
        start, stop = max(first, done.get(key, 0)), first + _span_bytes(tensor)
        if start < stop:
            done[key] = stop
            yield from _as_words(storage, start - start % 8, stop)


def _as_words(storage: torch.UntypedStorage, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
    """As integers, in which NaN equals NaN, and which compare eight bytes at a time."""
    raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[start:stop]
    whole = len(raw) - len(raw) % 8
    if whole:
        yield raw[:whole].view(torch.int64)
    if whole < len(raw):
        yield raw[whole:]


def _joined(words: list[Tensor]) -> Iterator[Tensor]:
    """On an accelerator each comparison waits for the device, so small tensors are compared as one."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for part in words:
        if part.is_cpu or len(part) > 1 << 20:
            yield part
        else:
            groups.setdefault((part.device, part.dtype), []).append(part)
    yield from map(torch.cat, groups.values())
