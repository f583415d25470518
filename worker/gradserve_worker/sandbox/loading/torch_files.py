"""What `torch.save` wrote, read without importing or running anything that the file names."""

import copy
import pickle
import warnings
from types import SimpleNamespace
from typing import Any, BinaryIO, Self

import numpy as np
import torch

from gradserve_common.wire.trees import Tree

OLD_FORMAT_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

# What tensors, arrays and plain containers are rebuilt from. Python 2's names appear up to pickle protocol 2.
_BUILTINS = {"set", "frozenset", "bytes", "bytearray", "complex", "slice", "list", "dict", "tuple", "int", "float"}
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
    "torch": {"Size", "Tensor", "device"} | {name for name, it in vars(torch).items() if isinstance(it, torch.dtype)},
    "torch._tensor": {"_rebuild_from_type_v2"},
    "torch._utils": {name for name in vars(torch._utils) if name.startswith("_rebuild_")},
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

    def __repr__(self) -> str:
        return f"<{self.class_name}>"


class _StubbingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _TRUSTED.get(module, ()) or (module == "torch" and name.endswith("Storage")):
            return super().find_class(module, name)
        return type(name, (Stub,), {"class_name": f"{module}.{name}"})


_STUBBING_PICKLE = SimpleNamespace(
    __name__="pickle",
    Unpickler=_StubbingUnpickler,
    load=lambda file, **options: _StubbingUnpickler(file, **options).load(),
)


def is_old_torch_file(start: bytes) -> bool:
    return start.startswith(b"\x80") and OLD_FORMAT_MAGIC in start[:32]


def read_torch_file(stream: BinaryIO) -> Tree:
    """The saved object, on the CPU, with arrays as tensors and a `Stub` for each object of an unknown class."""
    with warnings.catch_warnings(action="ignore"):  # torch's advice on how to call it is of no use to the sender
        try:
            saved = torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            stream.seek(0)
            saved = torch.load(stream, map_location="cpu", weights_only=False, pickle_module=_STUBBING_PICKLE)
    return _plain(saved)


def from_array(array: np.ndarray) -> Tree:
    """Numbers in any order of axes or bytes as a tensor, and text as strings. Any other array stays as it is."""
    if array.dtype.kind in "US":
        return array.astype(str).tolist()
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        return array
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"]))


def _plain(node: Any) -> Tree:
    if isinstance(node, torch.Tensor):
        return node.detach() if node.requires_grad else node
    if isinstance(node, np.ndarray):
        return from_array(node)
    if isinstance(node, np.generic):
        return node.item()
    if isinstance(node, Stub) and node.entries:  # a subclass of dict
        return _plain(node.entries)
    if isinstance(node, Stub) and isinstance(node.state, dict) and isinstance(node.state.get("data"), dict):
        return _plain(node.state["data"])  # a UserDict, such as a tokenizer's output
    if isinstance(node, dict):
        mapping = copy.copy(node)  # keeps a state_dict's `_metadata`
        for key, value in node.items():
            mapping[key] = _plain(value)
        return mapping
    if type(node) in (list, tuple):
        return type(node)(_plain(item) for item in node)
    return node
