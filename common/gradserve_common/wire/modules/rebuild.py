"""What a structure calls as it is read. These names and arguments are part of the format."""

import functools
import importlib
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CellType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_common.wire.modules.lookups import GuardedGlobals
from gradserve_common.wire.modules.missing import Missing
from gradserve_common.wire.modules.patches.authors import layers_of
from gradserve_common.wire.modules.placement import Placement
from gradserve_common.wire.modules.source import Source
from gradserve_common.wire.modules.stale import StaleTensor
from gradserve_common.wire.torch_internals import wrap_as

# Most of these are empty in most modules, and are left out of the structure.
HOOK_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if type(value) is OrderedDict)


@dataclass
class Arrival:
    """What a structure is read with."""

    source: Source
    tensors: Mapping[str, Tensor]
    placement: Placement
    register: Callable[[ModuleType], None]
    postponed: list[tuple[Any, Any, object]] = field(default_factory=list)  # to set at the end
    undo: ExitStack = field(default_factory=ExitStack)  # of what the model changes outside itself


class DELETED:
    """The value of a patch that removes a name."""


ARRIVING: ContextVar[Arrival] = ContextVar("arriving")


def current_arrival() -> Arrival:
    return ARRIVING.get()


def same(value: object) -> object:
    return value


def last(*values: object) -> object:
    return values[-1]


def finish(made: object, steps: list[object]) -> None:
    """The steps have run by the time that they are passed here."""


def library(name: str, *attributes: str) -> object:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        return Missing(error)
    try:
        return functools.reduce(getattr, attributes, module)
    except AttributeError:
        return Missing(ImportError(f"the worker's {name} has no {'.'.join(attributes)}"))


def ignore(*args: object, **kwargs: object) -> None:
    pass


def patch(arrival: Arrival, owner: object, name: str, value: object) -> None:
    arrival.postponed.append((owner, name, value))  # what it wraps may still be to arrive, by this very name


def patch_entry(arrival: Arrival, owner: object, path: tuple[str, ...], key: Any, value: object) -> None:
    if not isinstance(owner, Missing):
        arrival.postponed.append((functools.reduce(getattr, path, owner), key, value))


def apply_patches(arrival: Arrival) -> None:
    for owner, name, value in arrival.postponed:
        if isinstance(owner, dict):
            before = dict.get(owner, name, DELETED)
        else:
            before = getattr(owner, name) if isinstance(owner, FunctionType) else vars(owner).get(name, DELETED)
        arrival.undo.callback(_put, owner, name, before)
        _put(owner, name, value)


def _put(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, dict):
        if value is DELETED:
            owner.pop(name, None)
        else:
            owner[name] = value
    elif value is not DELETED:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def written_function(module: str, qualified_name: str) -> object:
    """The function that a library's `def` made, inside its decorators."""
    found: Any = library(module, *qualified_name.split("."))
    return found if isinstance(found, Missing) else layers_of(getattr(found, "__func__", found))[-1]


def default_dtype(arrival: Arrival, sent: torch.dtype) -> None:
    arrival.undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(arrival.placement.dtype or sent)


def guard_globals(arrival: Arrival, module: ModuleType, values: dict[str, Any], at_home: list[str]) -> None:
    scope, names = vars(module), frozenset(at_home)
    scope.update(values, globals=lambda: GuardedGlobals(scope, names))
    scope.setdefault("__getattr__", GuardedGlobals(scope, names).missing_attribute)
    if module.__name__ == "__main__":  # the one name that is always taken
        arrival.undo.callback(sys.modules.update, __main__=sys.modules["__main__"])
        sys.modules["__main__"] = module


def with_entries(value: object, entries: list[tuple[Any, Any, object]]) -> object:
    for held, name, entry in entries:
        held[name] = entry
    return value


def rekey(held: Any, objects: list[tuple[int, object]]) -> None:
    """Each object comes with the `id` that it had at home."""
    ids = {old: id(arrived) for old, arrived in objects}
    keys = [ids.get(key, key) for key in held]
    contents = list(zip(keys, held.values(), strict=True)) if isinstance(held, dict) else keys
    held.clear()
    (held.extend if isinstance(held, list) else held.update)(contents)


def namespace(arrival: Arrival, name: str, package: str | None, file: str | None) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(__package__=package, __builtins__=__builtins__)
    if file:
        module.__file__ = file
    arrival.register(module)
    return module


def assign(owner: object, values: dict[str, Any]) -> None:
    vars(owner).update(values)


def cell() -> CellType:
    return CellType()


def function(arrival: Arrival, key: str, module: ModuleType, cells: tuple[CellType, ...], *names: str) -> FunctionType:
    definition = arrival.source.definitions[key]
    by_name = dict(zip(definition.free, cells, strict=True))
    closure = tuple(by_name.get(name) or CellType() for name in definition.code.co_freevars)
    made = FunctionType(definition.code, vars(module), closure=closure)
    made.__name__, made.__qualname__, made.__module__ = names
    return made


def bind(
    made: FunctionType,
    read: dict[str, Any],
    enclosed: dict[str, Any],
    defaults: tuple[Any, ...],
    keyword_defaults: dict[str, Any],
    attributes: dict[str, Any],
) -> None:
    made.__globals__.update(read)
    for name, place in zip(made.__code__.co_freevars, made.__closure__ or (), strict=True):
        if name in enclosed:
            place.cell_contents = enclosed[name]
    made.__defaults__, made.__kwdefaults__ = defaults or None, keyword_defaults or None
    vars(made).update(attributes)


def method(unbound: Callable[..., Any], owner: object) -> MethodType:
    return MethodType(unbound, owner)


def cached_function(inner: Callable[..., Any], options: dict[str, Any]) -> object:
    return functools.lru_cache(**options)(inner)


def cached_property(getter: Callable[..., Any], name: str) -> object:
    made = functools.cached_property(getter)
    made.attrname = name
    return made


def read_only(mapping: dict[Any, Any]) -> object:
    return MappingProxyType(mapping)


def weak_reference(target: object) -> object:
    return weakref.ref(set() if target is None else target)


def layer(cls: type[nn.Module], empty_tables: tuple[str, ...]) -> nn.Module:
    made = object.__new__(cls)
    vars(made).update({name: OrderedDict() for name in empty_tables})
    return made


def transformers_layer(cls: type[nn.Module], empty_tables: tuple[str, ...], recordable: object) -> nn.Module:
    """A model gives hidden states only if its `__init__` has entered its class in a table of the library's."""
    made = layer(cls, empty_tables)
    table = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    if table is not None:
        dict.__setitem__(table, str(cls), recordable)
    return made


def dtype(arrival: Arrival, sent: torch.dtype) -> torch.dtype:
    return arrival.placement.dtype or sent


def device(arrival: Arrival) -> torch.device:
    return arrival.placement.device


def device_name(arrival: Arrival, attribute: str) -> str:
    return arrival.placement.device_name(attribute)


def generator(state: bytes, on: str) -> torch.Generator:
    return torch.Generator(on).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def tensor(arrival: Arrival, name: str, cls: type[Tensor], requires_grad: bool) -> Tensor:
    stored = arrival.tensors[name]
    values = arrival.placement.place(stored)
    if values is stored and not issubclass(cls, nn.Parameter):
        values = values.clone()  # modules resize their buffers, and a view of a file cannot grow
    return wrap_as(cls, values, requires_grad)


def share_memory(view: Tensor, whole: Tensor, strides: tuple[int, ...], offset: int) -> None:
    view.data = whole.detach().as_strided(view.shape, strides, int(whole.storage_offset()) + offset)


def stale_tensor(arrival: Arrival, name: str, label: str) -> Tensor:
    return StaleTensor.of(arrival.placement.place(arrival.tensors[name]), label)


def sparse_tensor(
    indices: Tensor, values: Tensor, shape: tuple[int, ...], layout: str, cls: type[Tensor], requires_grad: bool
) -> Tensor:
    made = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
    if layout != "sparse_coo":
        made = made.to_sparse(layout=getattr(torch, layout))
    return wrap_as(cls, made, requires_grad)


def hook_tensor(made: Tensor, hooks: list[Callable[..., Any]]) -> None:
    for hook in hooks:
        made.register_hook(hook)
