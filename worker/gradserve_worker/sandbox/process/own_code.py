"""Whether a job brings code of its own. One that does can change anything in its process, and so has it alone.

A pickle is a program, so it is first run on stand-ins, which import nothing and do nothing. It is no code of the job's
if all that it does is to put together layers of `LAYER_LIBRARIES`. Whatever is not understood counts as code.
"""

import pickle
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, BinaryIO

import torch

from gradserve_common.protocol.fields import ModelRequest, Request
from gradserve_common.protocol.files import File
from gradserve_common.protocol.models import ModuleModel, PickleModel
from gradserve_common.wire.modules import rebuild
from gradserve_worker.sandbox.loading.model import LAYER_LIBRARIES
from gradserve_worker.sandbox.torch_internals import REBUILDERS

# What a pickle may call, beside those libraries' classes: each makes a value, and changes nothing else.
MAKERS = {
    rebuild.__name__: {
        *("current_arrival", "same", "last", "finish", "layer", "transformers_layer", "read_only", "weak_reference"),
        *("tensor", "stale_tensor", "sparse_tensor", "share_memory", "generator", "dtype", "device", "device_name"),
        *("with_entries", "rekey", "default_dtype"),
    },
    "builtins": {"set", "frozenset", "slice", "range", "complex", "bytearray"},
    "__builtin__": {"set", "frozenset", "slice", "xrange", "complex"},
    "_codecs": {"encode"},
    "collections": {"OrderedDict", "defaultdict", "deque"},
    "functools": {"partial"},
    "kernels._internals.layer.layer": {"_rebuild_kernel_func"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "torch": {"Size", "device"},
    "torch._utils": REBUILDERS,
}
# What it may only hold.
VALUES = {"builtins": {"list", "dict", "tuple", "int", "float", "str", "bool"}}


def has_own_code(request: Request, peek: Callable[[File], AbstractContextManager[BinaryIO]]) -> bool:
    """`peek` opens a file, and leaves it for the job."""
    if not isinstance(request, ModelRequest):
        return any(request.code())
    if request.env:  # libraries remember what they read there
        return True
    model = request.model
    files = list(request.code())
    try:
        match model:
            case ModuleModel() if len(files) == 1:
                with peek(model.structure) as stream:
                    _DryRun(stream).load()
            case PickleModel(source=None) if len(files) == 1:
                with peek(model.checkpoint) as stream, zipfile.ZipFile(stream) as archive:
                    (name,) = (name for name in archive.namelist() if name.lower().endswith("/data.pkl"))
                    _DryRun(archive.open(name)).load()
            case _:
                return bool(files)
    except Exception:
        return True
    return False


class _IsCode(Exception):
    """The pickle does more than make layers."""


class _Made:
    """Stands for whatever a pickle makes. The class itself stands for a library's, which cannot be given state."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, items: object) -> None:
        pass


class _Held:
    """Stands for a function or constant that a layer holds, as one holds its activation. It cannot be called."""

    __slots__ = ()


class _DryRun(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _stand_in(module, name)

    def persistent_load(self, key: object) -> _Made:
        return _Made()


@lru_cache(maxsize=4096)
def _stand_in(module: str, name: str) -> Any:
    if module == rebuild.__name__ and name in _STEPS:
        return _STEPS[name]
    if name in MAKERS.get(module, ()):
        return _Made
    if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
        return lambda make, cls, arguments, state: make(*arguments)
    if (module, name) == ("torch._C", "_VariableFunctionsClass"):
        return _OPERATORS
    if name == "getattr" and module in ("builtins", "__builtin__"):
        return _operator
    if f"{module}.".startswith(LAYER_LIBRARIES):
        return _Made if name.lstrip("_")[:1].isupper() else _Held()
    if name in VALUES.get(module, ()) or (module == "torch" and _is_torchs_type(name)):
        return _Held()
    raise _IsCode


def _is_torchs_type(name: str) -> bool:
    return name == "Tensor" or name.endswith("Storage") or isinstance(vars(torch).get(name), torch.dtype)


def _operator(owner: object, name: str) -> _Held:
    """How `torch.tanh` is pickled."""
    if owner is not _OPERATORS:
        raise _IsCode
    return _Held()


def _assign(owner: object, values: object) -> None:
    if not isinstance(owner, _Made):
        raise _IsCode


def _library(module: str, name: str, *inner: str) -> Any:
    return _stand_in(module, ".".join((name, *inner)))


_OPERATORS = _Held()
_STEPS = {"assign": _assign, "library": _library}
