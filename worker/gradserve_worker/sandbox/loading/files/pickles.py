"""What `torch.save` or `pickle.dump` wrote, read without importing or running anything that the file names."""

import copy
import io
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, BinaryIO, Self
from zipfile import ZipInfo

import numpy as np
import torch

from gradserve_common.wire.trees import LONG_DOUBLES, Tree
from gradserve_worker.sandbox.loading.files.sniffing import SAVE_IT_AGAIN, WrongFormat
from gradserve_worker.sandbox.torch_internals import REBUILDERS, archive_reader, load_from_memory

_OLD_FORMAT_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

# What tensors, arrays and plain containers are rebuilt from. Python 2's names appear up to pickle protocol 2.
_BUILTINS = {
    *("set", "frozenset", "list", "dict", "tuple", "slice", "range", "xrange"),
    *("bytes", "bytearray", "complex", "int", "float"),
}
_TRUSTED = {
    "builtins": _BUILTINS,
    "__builtin__": _BUILTINS,
    "_codecs": {"encode"},
    "collections": {"OrderedDict"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "numpy.core.multiarray": {"_reconstruct", "scalar"},
    "numpy.core.numeric": {"_frombuffer"},
    "torch": {"Size", "Tensor", "device"}
    | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype | torch.qscheme)},
    "torch._tensor": {"_rebuild_from_type_v2"},
    "torch._utils": REBUILDERS,
    "torch.nn.parameter": {"Parameter"},
    "torch.serialization": {"_get_layout"},
    "torch.storage": {"UntypedStorage"},
}


class Stub:
    """Stands for an object of a class that we do not import. It keeps what the file gave that object."""

    class_name = ""  # such as "argparse.Namespace"
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        stub = super().__new__(cls)
        stub.arguments, stub.entries, stub.state = arguments, {}, None
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def __call__(self, *arguments: Any) -> Self:
        return type(self)(*arguments)

    def append(self, item: Any) -> None:
        self.arguments += (item,)

    def attribute(self, name: str) -> Any:
        return self.state.get(name) if isinstance(self.state, dict) else None

    def __repr__(self) -> str:
        return f"<{self.class_name}>"


class _StubbingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _TRUSTED.get(module, ()) or (module == "torch" and name.endswith("Storage")):
            return super().find_class(module, name)
        if (module, name) == ("torch.storage", "_load_from_bytes"):  # how plain pickle writes a tensor's values
            return lambda content: _load(io.BytesIO(content), None)
        if module == "joblib.numpy_pickle":  # its arrays lie between the pickle's instructions
            raise WrongFormat("a joblib file", f"Read it with joblib.load. {SAVE_IT_AGAIN}")
        return type(name, (Stub,), {"class_name": f"{module}.{name}"})


_STUBBING_PICKLE = SimpleNamespace(
    __name__="pickle",
    Unpickler=_StubbingUnpickler,
    load=lambda file, **options: _StubbingUnpickler(file, **options).load(),
)


def is_pickle(start: bytes) -> bool:
    """Protocol 0, Python 2's default, has no mark of its own: it is told by the dict, list or array that it opens."""
    return re.match(rb"\x80[\x02-\x05]|\([dl]p\d+\n|\(?cnumpy\.", start) is not None


def is_old_torch_file(start: bytes) -> bool:
    return start.startswith(b"\x80") and _OLD_FORMAT_MAGIC in start[:32]


def is_torch_zip(members: Iterable[ZipInfo]) -> bool:
    inside = {member.filename.partition("/")[2] for member in members}
    return "data.pkl" in inside and "constants.pkl" not in inside  # which TorchScript has


def read_torch_file(stream: BinaryIO, mapped: Callable[[], memoryview] | None = None) -> Tree:
    """The saved object, on the CPU, with arrays as tensors and a `Stub` for each object of an unknown class.

    `mapped` gives the bytes of an uncompressed zip file, for its tensors to share.
    """
    return _plain(_load(stream, mapped))


def read_pickle(stream: BinaryIO) -> Tree:
    """The same for a plain pickle. Python 2 wrote an array's bytes as a string, which only Latin-1 keeps."""
    with warnings.catch_warnings(action="ignore"):
        saved = _StubbingUnpickler(stream, encoding="latin1").load()
    if stream.read(1) == pickle.PROTO:
        raise WrongFormat("several pickles, one after another", "Save them together, as one tuple, list or dict.")
    return _plain(saved)


def from_array(array: np.ndarray) -> Tree:
    """Numbers in any order of axes or bytes as a tensor, and text as strings. Any other array stays as it is."""
    if array.dtype.kind in "US":
        return array.astype(str).tolist()
    if array.dtype.kind not in "biufc" or array.dtype.char in LONG_DOUBLES:
        return array
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"]))


def _load(stream: BinaryIO, mapped: Callable[[], memoryview] | None) -> Any:
    with warnings.catch_warnings(action="ignore"):  # torch's advice on how to call it is of no use to the sender
        if mapped is not None and _can_be_mapped(reader := archive_reader(stream)):
            whole = torch.frombuffer(mapped(), dtype=torch.uint8).untyped_storage()
            return load_from_memory(reader, whole, _STUBBING_PICKLE)
        stream.seek(0)
        try:
            return torch.load(stream, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, UnicodeDecodeError):
            stream.seek(0)
            return torch.load(stream, "cpu", _STUBBING_PICKLE, weights_only=False, encoding="latin1")


def _can_be_mapped(reader: Any) -> bool:
    """Not if its bytes must be swapped, or if another tool has zipped it again and left its tensors unaligned."""
    order = reader.get_record("byteorder").decode() if reader.has_record("byteorder") else "little"
    offsets = (reader.get_record_offset(name) for name in reader.get_all_records() if name.startswith("data/"))
    return order == sys.byteorder and all(offset % 16 == 0 for offset in offsets)


def _samples(dataset: Stub) -> tuple[torch.Tensor, ...] | None:
    """The tensors of a `TensorDataset`, or of a part of one, such as `random_split` gives."""
    if dataset.class_name == "torch.utils.data.dataset.TensorDataset":
        return tuple(map(_plain, dataset.attribute("tensors")))
    if dataset.class_name == "torch.utils.data.dataset.Subset" and isinstance(dataset.attribute("dataset"), Stub):
        whole, indices = _samples(dataset.attribute("dataset")), _plain(dataset.attribute("indices"))
        if whole is not None:
            rows = torch.as_tensor(indices if isinstance(indices, torch.Tensor) else list(indices), dtype=torch.int64)
            return tuple(tensor[rows] for tensor in whole)
    return None


def _plain(node: Any) -> Tree:
    if isinstance(node, torch.Tensor):
        return node.detach().requires_grad_() if node.requires_grad else node
    if isinstance(node, np.ndarray):
        return from_array(node)
    if isinstance(node, np.generic):
        return node.item()
    if isinstance(node, Stub) and node.entries:  # a subclass of dict
        return _plain(node.entries)
    if isinstance(node, Stub) and isinstance(node.attribute("data"), dict):
        return _plain(node.state["data"])  # a UserDict, such as a tokenizer's output
    if isinstance(node, Stub) and (samples := _samples(node)) is not None:
        return samples if len(samples) == 2 else [samples]  # one batch, however many tensors it has
    if isinstance(node, dict):
        mapping = copy.copy(node)  # keeps a state_dict's `_metadata`
        for key, value in node.items():
            mapping[key] = _plain(value)
        return mapping
    if type(node) in (list, tuple):
        return type(node)(_plain(item) for item in node)
    return node
