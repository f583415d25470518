"""Writes a model's structure."""

import functools
import io
import os
import pickle
import sys
import types
import weakref
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, is_typeddict

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradserve_common.wire.modules import lightning, rebuild, rebuild_classes
from gradserve_common.wire.modules.blame import Paths
from gradserve_common.wire.modules.classes import reduce_class
from gradserve_common.wire.modules.functions import Functions, has_library_name
from gradserve_common.wire.modules.held_tensors import HeldTensors
from gradserve_common.wire.modules.layers import reduce_layer
from gradserve_common.wire.modules.missing import LeftBehind
from gradserve_common.wire.modules.origins import is_library, look_up, public_home
from gradserve_common.wire.modules.patches.authors import refuse_mock
from gradserve_common.wire.modules.patches.names import COMPILED
from gradserve_common.wire.modules.patches.originals import is_replaced
from gradserve_common.wire.modules.patches.sending import Patches
from gradserve_common.wire.modules.patches.surroundings import refuse_modes
from gradserve_common.wire.modules.source import write_source
from gradserve_common.wire.modules.steps import ARRIVAL, Call, IfSent, KeyedByIds, Reduced, portable_values
from gradserve_common.wire.modules.versions import write_versions
from gradserve_common.wire.torch_internals import OPERATOR_CLASSES, CustomOperator, uncompiled
from gradserve_common.wire.trees import Unsendable

VERSION = 1
PICKLE_PROTOCOL = 4

# Types such as `function` call themselves builtins, but are found only in `types`.
_IN_TYPES = {value: name for name, value in vars(types).items() if isinstance(value, type)}
_OUR_STEPS = (rebuild.__name__, rebuild_classes.__name__)

# What pickle cannot send, or would send wrongly, by exact type.
_REDUCERS: dict[type, Callable[[Any], Reduced | None]] = {
    types.CellType: lambda _: (rebuild.cell, ()),  # filled by the functions that share it
    types.MappingProxyType: lambda proxy: (rebuild.read_only, (dict(proxy),)),
    staticmethod: lambda member: (staticmethod, (member.__func__,)),
    classmethod: lambda member: (classmethod, (member.__func__,)),
    property: lambda member: (property, (member.fget, member.fset, member.fdel)),
    functools.cached_property: lambda member: (rebuild.cached_property, (member.func, member.attrname)),
    weakref.ref: lambda reference: (rebuild.weak_reference, (reference(),)),
    TypeVar: lambda variable: (TypeVar, (variable.__name__,)),
    type(os.environ): lambda environ: (rebuild.library, ("os", "environ" if _is_text(environ) else "environb")),
    io.TextIOWrapper: lambda stream: _standard_stream(stream),
    **dict.fromkeys(OPERATOR_CLASSES, lambda op: (rebuild.library, ("torch", "ops", *str(op).split(".")))),
    torch.device: lambda device: None if device.type == "meta" else (rebuild.device, (ARRIVAL,)),
    torch.Generator: lambda source: (rebuild.generator, (source.get_state().numpy().tobytes(), source.device.type)),
}


@dataclass(frozen=True)
class Packed:
    version: int
    structure: bytes
    source: bytes  # the same bytes for the same definitions, whatever values they read
    tensors: dict[str, Tensor]  # the model's own, not copies


def pack(model: nn.Module, functions: Mapping[str, object]) -> Packed:
    """The model, with named functions or modules, such as its loss, that may share objects with it."""
    if not isinstance(model, nn.Module):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise Unsendable(f"The model is {what}. Pass an instance of torch.nn.Module.")
    refuse_modes()
    paths, structure = Paths({"model": model, **functions}), io.BytesIO()
    pickler = _Pickler(structure, HeldTensors(model, paths.to), paths)
    try:
        pickler.dump((model, dict(functions), _Ending()))
    except Unsendable as error:
        raise Unsendable(f"{paths.to(pickler.latest)} cannot be sent: {error}") from None
    except MemoryError:
        raise
    except Exception as error:
        raise Unsendable(
            f"{paths.to(pickler.latest)} cannot be sent: it is a {type(pickler.latest).__name__} ({error}). "
            "Remove it, create it where it is used, or leave it out in its owner's __getstate__."
        ) from error
    structure.write(write_versions(pickler.functions.libraries))
    return Packed(VERSION, structure.getvalue(), write_source(pickler.functions.definitions), pickler.tensors.by_name)


class _Ending:
    """Arrives as the next hook's number, after the steps that are known only when all else has been written."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: HeldTensors, paths: Paths) -> None:
        super().__init__(file, PICKLE_PROTOCOL)
        self._paths, self._patches = paths, Patches()
        self.tensors, self.functions = tensors, Functions(self._patches)
        self._by_ids: list[Collection[Any]] = []
        self._if_sent: list[IfSent] = []
        self.latest: object = None  # the one at fault, if pickling fails

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is Call:
            return value.reduced
        if cls is types.FunctionType and value.__module__ in _OUR_STEPS:
            return NotImplemented
        if cls is _Ending:
            return self._ending()
        if cls is IfSent:
            self._if_sent.append(value)
            return rebuild.same, (value.arrived,)
        if cls is KeyedByIds:
            self._by_ids.append(value.held)
            return rebuild.same, (value.held,)
        self.latest = value
        return self._reduce(value, cls) or NotImplemented

    def _ending(self) -> Reduced:
        patches = []
        for place, value, step in self._patches.take_steps():
            self._paths.add(place, value)
            patches.append(step)
        if steps := patches + self.functions.lookup_steps(self._paths.strings):
            return rebuild.last, (*steps, _Ending())  # what these bring may need more
        steps = [*self.tensors.sharing_steps(), *self._steps_by_identity()]
        if torch.get_default_dtype() is not torch.float32:
            steps.append(Call(rebuild.default_dtype, ARRIVAL, torch.get_default_dtype()))
        return rebuild.last, (*steps, RemovableHandle.next_id)

    def _steps_by_identity(self) -> Iterator[Call]:
        """What depends on which objects have been written. An object's `id` is another on the worker."""
        written = self.memo.copy() if self._by_ids or self._if_sent else {}
        for wanted in self._if_sent:
            entries = [(wanted.arrived, at, found) for at, found in enumerate(wanted.objects) if id(found) in written]
            yield Call(rebuild.with_entries, None, entries)
        for held in self._by_ids:
            if objects := [(key, written[key][1]) for key in held if key in written]:
                yield Call(rebuild.rekey, held, objects)

    def _reduce(self, value: Any, cls: type) -> Reduced | None:
        if cls is types.FunctionType:
            return self.functions.reduce(value)
        if issubclass(cls, type):
            return self._reduce_class(value)
        if issubclass(cls, Tensor):
            return self.tensors.reduce(value)
        if issubclass(cls, nn.Module):
            return reduce_layer(value)
        if issubclass(cls, types.ModuleType):
            return self.functions.reduce_module(value)
        if cls in _REDUCERS:
            return _REDUCERS[cls](value)
        if cls is types.MethodType:
            # A library's class method, such as `apply`, has a name only through its class.
            by_name = isinstance(value.__self__, type) and is_library(value.__module__)
            return None if by_name else (rebuild.method, (value.__func__, value.__self__))
        if cls is functools._lru_cache_wrapper:
            if not has_library_name(value):
                return rebuild.cached_function, (value.__wrapped__, value.cache_parameters())
            self._patches.note(value)
        if cls in COMPILED and _has_lost_its_name(value):
            return rebuild.library, (value.__module__, value.__name__)
        if cls is torch.jit.ScriptFunction and (original := uncompiled(value)):
            return rebuild.same, (original,)
        if package := lightning.package_of(cls, "Trainer"):
            return lightning.reduce_trainer(value, package)
        if cls.__name__.endswith("Client") and cls.__module__.startswith("gradserve."):  # and its key stays at home
            return LeftBehind, ("The gradserve client", "A job cannot send jobs. Call the client outside the model.")
        refuse_mock(value)
        if cls is CustomOperator:
            raise Unsendable(
                "it is a torch.library.custom_op, which is registered only in this process. "
                "Write it as a torch.autograd.Function."
            )
        if issubclass(cls, Path):  # a WindowsPath cannot be made on Linux
            return Path, (value.as_posix(),)
        if cls in (Namespace, types.SimpleNamespace) or not is_library(cls.__module__):
            return _with_portable_state(value)
        return None

    def _reduce_class(self, cls: type) -> Reduced | None:
        if is_library(cls.__module__):
            self.functions.libraries.add(cls.__module__)
            if look_up(cls.__module__, cls.__qualname__) is cls:
                self._patches.note(cls)
                home = public_home(cls)
                return None if home == cls.__module__ else (rebuild.library, (home, cls.__qualname__))
            if _has_lost_its_name(cls):
                self._patches.note(cls)
                return rebuild.library, (cls.__module__, *cls.__qualname__.split("."))
            if cls in _IN_TYPES:
                return getattr, (types, _IN_TYPES[cls])
            if "__module__" not in vars(cls):  # written in C, so it has no members to send
                return None
        return (rebuild.same, (dict,)) if is_typeddict(cls) else reduce_class(cls, self.functions)


def _has_lost_its_name(value: Any) -> bool:
    """Whether a patch has taken its place. The worker finds it by that name, before it applies the patch."""
    return look_up(getattr(value, "__module__", None), value.__name__) is not value and is_replaced(value)


def _is_text(environ: object) -> bool:
    """Either stands for the worker's own: no variable travels unless the call lists it."""
    return environ is not getattr(os, "environb", None)


def _standard_stream(stream: object) -> Reduced | None:
    names = [name for name in ("stdout", "stderr") if stream in (getattr(sys, name), getattr(sys, f"__{name}__"))]
    return (rebuild.library, ("sys", names[0])) if names else None


def _with_portable_state(value: object) -> Reduced | None:
    reduced = value.__reduce_ex__(PICKLE_PROTOCOL)
    if isinstance(reduced, str):
        raise Unsendable("it is pickled by its name, in a module that a worker does not have. Send what it wraps.")
    if len(reduced) > 2 and type(reduced[2]) is dict:
        made, state, (items, entries, setter) = reduced[:2], reduced[2], (*reduced[3:], None, None, None)[:3]
        # Pickle would ask the empty object for a __setstate__, which a __getattr__ of the user's may not survive.
        setter = setter or (None if hasattr(type(value), "__setstate__") else rebuild.assign)
        return *made, portable_values(state), items, entries, setter
    return reduced
