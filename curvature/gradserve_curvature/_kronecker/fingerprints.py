"""Hashes that tell whether two jobs have the same weights and the same loss."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from gradserve_curvature._kronecker.bytecode import paths_read, steps
from gradserve_curvature._loss.criteria import Criterion
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.named import CriterionLoss
from gradserve_curvature._model_state.reachable import is_installed, is_of_a_library, package_of, read

_ENTRIES_AT_ONCE = 2**22
_PLAIN = bool | int | float | str | bytes | None
_MOST_ARRAY_BYTES = 2**26  # a larger one is a data set, and counts by its shape
_SETTINGS = int, float, tuple, Enum, Tensor, np.ndarray, np.generic, SimpleNamespace
# What a loss only keeps records in: these packages' objects, and a container on which it calls these methods.
_NO_PART = ("logging", "_io", "os", "torchmetrics")
_RECORDING = ("append", "extend", "add", "update")


def tensor_fingerprint(tensor: Tensor) -> bytes:
    """Of its values in float32, so that a job in float64 has the same weights."""
    digest = xxhash.xxh3_128(str(tuple(tensor.shape)).encode())
    for part in tensor.detach().to_dense().reshape(-1).split(_ENTRIES_AT_ONCE):
        values = part.float() if part.is_floating_point() else part
        digest.update(values.cpu().contiguous().view(torch.uint8).numpy())
    return digest.digest()


def loss_fingerprint(of: DataLoss) -> str:
    chosen = of.batch_loss()
    loss = _one_spelling(chosen.criterion) if isinstance(chosen, CriterionLoss) else [of.loss, of.reduction]
    return xxhash.xxh3_128_hexdigest("\n".join(_Facts().of((loss, of.output_key))).encode())


def _one_spelling(criterion: Criterion) -> dict[str, object]:
    """So that "cross_entropy" and `nn.CrossEntropyLoss()` are one loss, as are weights in a list and in a tensor."""
    arguments = inspect.signature(criterion.function).parameters
    defaults = {name: argument.default for name, argument in arguments.items()}
    options = {
        name: torch.as_tensor(value, dtype=torch.float32) if name.endswith("weight") else value
        for name, value in criterion.options.items()
        if not (isinstance(value, _PLAIN) and name in defaults and value == defaults[name])
    }
    return vars(criterion) | {"options": options}


class _Facts:
    """What decides a loss: its code, and the values that it holds or reads. Not its name, file or line.

    Of an object such as a program's `args`, only the attributes that the code reads count. A library's code counts
    by its name.
    """

    def __init__(self) -> None:
        self._seen: dict[object, object] = {}  # holding each keeps its id its own

    def of(self, value: object) -> Iterator[str]:
        key = (id(value.__self__), value.__func__) if inspect.ismethod(value) else id(value)
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, Tensor):
            yield tensor_fingerprint(value).hex()
        elif isinstance(value, np.ndarray | np.generic):
            is_read = value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject
            yield f"{value.shape} {value.dtype} {xxhash.xxh3_128_hexdigest(value.tobytes()) if is_read else ''}"
        elif isinstance(value, set | frozenset):
            yield from sorted(fact for member in value for fact in self.of(member))
        elif isinstance(value, tuple):  # whether equal ones are one object is the compiler's choice
            yield from (fact for part in value for fact in self.of(part))
        elif key not in self._seen:
            self._seen[key] = value
            yield from (fact for part in _held_by(value) for fact in self.of(part))


def _held_by(value: object) -> list[object]:
    if isinstance(value, CodeType):
        return list(steps(value))
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return _of_function(value.__func__, value.__self__)
    if inspect.isroutine(value) or isinstance(value, type | ModuleType):
        return _of_function(value, None)
    if package_of(type(value)) in _NO_PART:
        return []
    if isinstance(value, Mapping):
        return [part for key in sorted(value, key=str) for part in (key, value[key])]
    if isinstance(value, list):
        return value
    if isinstance(value, Enum):
        return [value.name, value.value]
    if isinstance(value, nn.Module):
        tensors = *value.buffers(False), *value.parameters(False)
        return [type(value).__name__, value.forward, _settings_of(value), tensors, *value.children()]
    return [_settings_of(value), value.__call__ if callable(value) else None]


def _of_function(function: Any, owner: object) -> list[object]:
    if not inspect.isfunction(function):
        return [getattr(function, "__name__", None)]
    code = function.__code__
    cells = [read(cell, "cell_contents") for cell in function.__closure__ or ()]
    if is_installed(code.co_filename):
        return [function.__qualname__, *cells, owner if is_of_a_library(type(owner)) else None]
    variables = dict(zip(code.co_freevars, cells, strict=True))
    if owner is not None and code.co_argcount:
        variables[code.co_varnames[0]] = owner
    values = [
        _at_end_of((function.__globals__ if path.is_global else variables).get(path.variable), path.attributes)
        for path in paths_read(code)
    ]
    return [code, function.__defaults__, function.__kwdefaults__, *values]


def _at_end_of(value: object, path: Sequence[str]) -> object:
    """A method of a tensor or of a container, as in `weights.to(device)`, stands for its owner."""
    for name in path:
        if isinstance(value, _PLAIN | Tensor | np.ndarray | np.generic):
            break
        try:
            attribute = getattr(value, name)
        except Exception:  # the loss reads it on some other way through its code, or not at all
            return None
        if isinstance(value, Collection) and not isinstance(value, nn.Module) and inspect.isroutine(attribute):
            return None if name in _RECORDING else value
        value = attribute
    return value


def _settings_of(holder: object) -> dict[str, object]:
    """Of one that is used whole. Text counts only in a layer: elsewhere it is mostly a run's names and folders.
    Lists and functions count only in a library's layer, whose code is not read."""
    kinds: tuple[type, ...] = _SETTINGS
    if isinstance(holder, nn.Module):
        kinds += (str, list, FunctionType) if is_of_a_library(type(holder)) else (str,)
    own = vars(holder) if hasattr(holder, "__dict__") else {name: read(holder, name) for name in _slots_of(holder)}
    public = {name: held for name, held in own.items() if not name.startswith("_") and name != "training"}
    return {name: held for name, held in public.items() if isinstance(held, kinds)}


def _slots_of(holder: object) -> list[str]:
    return [name for name, member in inspect.getmembers_static(type(holder)) if inspect.ismemberdescriptor(member)]
