"""Whose code a value is, and what it wraps."""

import sys
from contextlib import suppress
from functools import _lru_cache_wrapper, cached_property, partial, partialmethod
from types import FunctionType, MethodType, ModuleType
from typing import Any

from gradserve_common.wire.modules.origins import is_library, is_library_function
from gradserve_common.wire.trees import Unsendable

_DESCRIPTORS = {staticmethod: "__func__", classmethod: "__func__", property: "fget", cached_property: "func"}
_DEPTH = 6  # of wrappers around wrappers


def undressed(member: Any) -> Any:
    """The function in a static method, a property or the like."""
    while type(member) in _DESCRIPTORS:
        member = getattr(member, _DESCRIPTORS[type(member)])
    return member


def layers_of(value: object) -> list[Any]:
    """The value, what it says that it wraps, and so on inwards."""
    layers = [undressed(value)]
    while len(layers) <= 2 * _DEPTH and type(layers[-1]) in (FunctionType, _lru_cache_wrapper):
        if (inner := vars(layers[-1]).get("__wrapped__")) is None:
            break
        layers.append(undressed(inner))
    return layers


def parts_of(value: Any) -> list[Any]:
    """What calling it may call, apart from its own code."""
    cls = type(value)
    if cls in _DESCRIPTORS:
        return [undressed(value)]
    if cls is MethodType:
        return [value.__func__, value.__self__]
    if issubclass(cls, partial | partialmethod):
        return [value.func, *value.args, *value.keywords.values()]
    if "<locals>" in cls.__qualname__:  # a decorator's object, whose methods hold what it was given
        return [member for name, member in vars(cls).items() if name in ("forward", "__call__")]
    parts = layers_of(value)[1:2]
    for cell in (cls is FunctionType and value.__closure__) or ():
        with suppress(ValueError):  # not assigned yet
            parts.append(cell.cell_contents)
    return parts


def is_users(value: Any, depth: int = _DEPTH) -> bool:
    """Whether it is, or wraps, a function or a class of the user's, an instance of one, or a mock."""
    cls = type(value)
    if _is_mock(value):
        return True
    if cls is FunctionType and not is_library_function(value):
        # What a library writes with exec has no module, or one that was never imported.
        return not value.__code__.co_filename.startswith("<") or _is_users_module(value.__globals__.get("__name__"))
    if _is_users_class(value if issubclass(cls, type) else cls):
        return True
    return depth > 0 and any(is_users(part, depth - 1) for part in parts_of(value) if is_code(part))


def is_code(value: object) -> bool:
    return callable(value) or type(value) in _DESCRIPTORS or type(value) is partialmethod


def refuse_mock(value: object) -> None:
    if _is_mock(value):
        raise Unsendable("it is a mock, which records its calls in this process. Use a function of your own.")


def _is_mock(value: object) -> bool:
    mocks = sys.modules.get("unittest.mock")
    made = vars(value).get("mock") if type(value) is FunctionType else value  # `autospec` makes a function
    return mocks is not None and issubclass(type(made), mocks.NonCallableMock)


def module_of(value: Any) -> str:
    """Where it was written, which `functools.wraps` does not hide."""
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__"))
    if issubclass(type(value), ModuleType):
        return str(value.__name__)
    return str((value if issubclass(type(value), type) else type(value)).__module__)


def package_of(value: object) -> str:
    return module_of(value).partition(".")[0]


def _is_users_class(cls: type) -> bool:
    if is_library(module_of(cls)):
        return False
    methods = (member for member in map(undressed, vars(cls).values()) if type(member) is FunctionType)
    return _is_users_module(cls.__module__) or any(is_users(method, 0) for method in methods)


def _is_users_module(name: str | None) -> bool:
    has_file = "__file__" in getattr(sys.modules.get(name or ""), "__dict__", ())
    return name == "__main__" or (has_file and not is_library(name))
