"""The Python state that a forward pass can read: attributes, containers, closures, globals and classes.

It is found once, by a walk. Whether any of it has been rebound since is then a few loops that run in C.
"""

import dis
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from operator import is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

MOST_ITEMS = 10_000  # of a container that is longer, such as a vocabulary, only the length counts
MOST_OBJECTS = 20_000  # beside the modules; the nearest are taken, as a model may lead to a whole application

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_INSTALLED = tuple({sysconfig.get_path(place) for place in ("stdlib", "purelib", "platlib")})
_HOLDERS = frozenset({"types", "argparse", "collections", "functools"})  # of the standard library's packages
_OURS = __name__.partition(".")[0]
MISSING = object()


class Reachable:
    def __init__(self, roots: Iterable[object], apart: Iterable[object] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.arrays: list[Any] = []  # NumPy's
        self._mappings: list[Mapping[Any, Any]] = []
        self._collections: list[Any] = []
        self._users_classes: list[type] = []
        self._long: list[Any] = []
        self._entries: dict[tuple[int, str], Mapping[str, Any]] = {}  # single names, in a namespace with much else
        self._attributes: list[tuple[object, str]] = []
        seen = {id(item): item for item in apart}
        waiting, room = deque(roots), MOST_OBJECTS
        while waiting:
            item = waiting.popleft()
            if type(item) in _ATOMS or id(item) in seen:
                continue
            seen[id(item)] = item
            if issubclass(type(item), nn.Module):
                room += 2 * len(vars(item))
            elif (room := room - 1) < 0:
                continue
            waiting += self._watch(item)
        # Most of a module's tables are empty.
        self._empty = [container for container in (*self._mappings, *self._collections) if not container]
        self._mappings, self._collections = ([*filter(None, group)] for group in (self._mappings, self._collections))
        self._sized = [*self._mappings, *self._collections, *self._long]
        self._lengths, self._held = list(map(len, self._sized)), list(self._members())

    def is_as_it_was(self) -> bool:
        if any(self._empty) or list(map(len, self._sized)) != self._lengths:
            return False
        return all(map(is_, self._members(), self._held)) or all(map(_is_alike, self._members(), self._held))

    def _members(self) -> Iterator[object]:
        return chain(
            chain.from_iterable(self._mappings),
            chain.from_iterable([mapping.values() for mapping in self._mappings]),
            chain.from_iterable(self._collections),
            [namespace.get(name, MISSING) for (_, name), namespace in self._entries.items()],
            [read(owner, name) for owner, name in self._attributes],
        )

    def _watch(self, item: Any) -> Iterable[object]:
        """Notes what can change in it, and gives what it leads to."""
        kind = type(item)
        if issubclass(kind, Tensor):
            self.tensors.append(item)
            return ()
        if issubclass(kind, dict | list | set | deque | tuple | frozenset):
            is_plain = kind.__module__ in ("builtins", "collections")
            return [*self._container(item), *(() if is_plain else self._instance(item))]
        if kind is FunctionType:
            return self._function(item)
        if kind is MethodType:
            return item.__self__, item.__func__
        if kind is partial:
            return item.func, item.args, item.keywords
        if kind in (staticmethod, classmethod, property):
            return [item.fget if kind is property else item.__func__]
        if kind is CellType:
            return self._fields(item, ["cell_contents"])
        if issubclass(kind, type):
            return self._class(item)
        if (kind.__module__, kind.__name__) == ("numpy", "ndarray"):
            self.arrays.append(item)
        return self._instance(item)

    def _container(self, item: Any) -> Iterable[object]:
        if len(item) > MOST_ITEMS:
            self._long.append(item)
            return ()
        if isinstance(item, dict):
            self._mappings.append(item)
            return item.values()
        if not isinstance(item, tuple | frozenset):
            self._collections.append(item)
        return item  # type: ignore[no-any-return]

    def _instance(self, item: object) -> Iterable[object]:
        kind = type(item)
        package = package_of(kind)
        is_standard = package in sys.stdlib_module_names and package not in _HOLDERS
        if package == _OURS or (is_standard and not issubclass(kind, nn.Module)):
            return ()  # such as a logger, a file or a lock
        slots = [
            name
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        ]
        found = [kind, *self._fields(item, slots)]
        with suppress(AttributeError):
            found.append(object.__getattribute__(item, "__dict__"))
        return found

    def _class(self, kind: type) -> Iterable[object]:
        if kind is nn.Module or package_of(kind) in sys.stdlib_module_names:
            return ()
        if is_of_a_library(kind):
            return [*kind.__bases__, *self._names(kind, vars(kind), ["forward", "__call__"])]
        self._users_classes.append(kind)
        self._mappings.append(vars(kind))
        return [
            *kind.__bases__,
            *(member for name, member in vars(kind).items() if name not in ("__init__", "__annotations__")),
        ]

    def _function(self, function: FunctionType) -> Iterable[object]:
        if package_of(function) in (_OURS, "gradserve_common"):
            return ()
        found = [*(function.__closure__ or ()), *self._fields(function, ["__code__", "__defaults__", "__kwdefaults__"])]
        if is_installed(function.__code__.co_filename):
            return found
        global_names, names = _names_read_by(function.__code__)
        found += [vars(function), *self._names(function.__globals__, function.__globals__, global_names)]
        for item in found:  # as in `config.SCALE` or `torch.nn.functional.gelu`
            value = read(item, "cell_contents") if type(item) is CellType else item
            if type(value) is ModuleType:
                found += self._names(value, vars(value), [name for name in names if name in vars(value)])
        return found

    def _names(self, owner: object, namespace: Mapping[str, Any], names: Iterable[str]) -> list[object]:
        new = [name for name in names if (id(owner), name) not in self._entries]
        self._entries.update({(id(owner), name): namespace for name in new})
        return [namespace.get(name) for name in new]

    def _fields(self, owner: object, names: list[str]) -> list[object]:
        self._attributes += [(owner, name) for name in names]
        return [read(owner, name) for name in names]


def is_installed(path: str) -> bool:
    """Whether this file is a library's."""
    return path.startswith(_INSTALLED)


def is_of_a_library(kind: type) -> bool:
    return is_installed(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def package_of(definition: type | FunctionType) -> str:
    return str(definition.__module__).partition(".")[0]


def read(owner: object, name: str) -> object:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # an empty slot, or an empty cell
        return MISSING


def _is_alike(now: object, before: object) -> bool:
    return now is before or (type(now) in _ATOMS and type(now) is type(before) and now == before)


@lru_cache(maxsize=1024)
def _names_read_by(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals, and all names, those of attributes too."""
    codes = [code]
    for outer in codes:
        codes += [constant for constant in outer.co_consts if isinstance(constant, CodeType)]
    loads = (op.argval for inner in codes for op in dis.get_instructions(inner) if op.opname == "LOAD_GLOBAL")
    return frozenset(loads), frozenset(name for inner in codes for name in inner.co_names)
