"""Hashes that tell whether two jobs have the same weights and the same loss."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, ModuleType

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from gradserve_curvature._loss.criteria import Criterion
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.named import CriterionLoss
from gradserve_curvature._model_state.reachable import names_read_by, read

_ENTRIES_AT_ONCE = 2**22
_PLAIN = bool | int | float | str | bytes | None
_HOLDERS = ("types", "argparse")  # of the standard library's packages, those whose objects hold users' settings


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
    return xxhash.xxh3_128_hexdigest("\n".join(_Facts().of([loss, of.output_key])).encode())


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
    """What decides a loss: its code, and the numbers that it holds or reads. Not its name, file or line."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}  # holding each keeps its id its own
        self._objects: list[object] = []
        self._names_in_code: set[str] = set()

    def of(self, loss: object) -> Iterator[str]:
        """Of an object such as a program's `args`, only the attributes that the code names count."""
        yield from self._walk(loss)
        followed: set[tuple[int, str]] = set()
        while new := [
            (owner, name)
            for owner in self._objects
            for name in sorted(self._names_in_code)
            if (id(owner), name) not in followed
        ]:
            for owner, name in new:
                followed.add((id(owner), name))
                yield from self._walk(_attribute(owner, name))

    def _walk(self, value: object) -> Iterator[str]:
        if isinstance(value, np.ndarray | np.generic):
            yield from self._walk(torch.from_numpy(np.array(value, float)) if value.dtype.kind in "biuf" else None)
        elif isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, Tensor):
            yield tensor_fingerprint(value).hex()
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._held_by(value):
                yield from self._walk(part)

    def _held_by(self, value: object) -> list[object]:
        if isinstance(value, Mapping):
            return [part for key in sorted(value, key=str) for part in (key, value[key])]
        if isinstance(value, tuple | list):
            return list(value)
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, CodeType):
            self._names_in_code.update(value.co_names)
            return [value.co_code, value.co_consts, value.co_names]
        if inspect.ismethod(value):
            self._objects.append(value.__self__)
            return [value.__func__]
        if str(getattr(value, "__module__", "")).startswith("torch.") and not isinstance(value, nn.Module):
            return [getattr(value, "__name__", None)]
        if inspect.isfunction(value):
            cells = [read(cell, "cell_contents") for cell in value.__closure__ or ()]
            of_module = [value.__globals__.get(name) for name in sorted(names_read_by(value.__code__)[0])]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *of_module]
        self._objects.append(value)
        if isinstance(value, nn.Module):
            own = {name: held for name, held in vars(value).items() if not name.startswith("_") and name != "training"}
            tensors = *value.buffers(False), *value.parameters(False)
            return [type(value).__name__, type(value).forward, own, *tensors, *value.children()]
        if callable(value) and not isinstance(value, type) and inspect.isfunction(type(value).__call__):
            return [type(value).__call__, getattr(value, "__dict__", None)]
        return []


def _attribute(owner: object, name: str) -> list[object]:
    """Its name and value, or nothing if it has no part in the loss. No code is run."""
    if isinstance(owner, ModuleType):  # as in `config.SCALE`. A library's functions vary with its version.
        value = vars(owner).get(name)
        return [name, value] if isinstance(value, int | float | Tensor | np.ndarray) else []
    package = (owner if isinstance(owner, type) else type(owner)).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package not in _HOLDERS:
        return []  # such as a logger or a file
    if isinstance(owner, nn.Module):
        own = dict(owner.named_buffers(recurse=False)) | dict(owner.named_parameters(recurse=False))
        if name in (parts := own | dict(owner.named_children())):
            return [name, parts[name]]
    value = inspect.getattr_static(owner, name, None)
    if isinstance(value, property | staticmethod | classmethod):
        value = value.fget if isinstance(value, property) else value.__func__
    return [] if value is None else [name, value]
