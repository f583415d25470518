"""What a function's own name tells, where its library's text does not."""

import inspect
import re
from functools import partial, partialmethod
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import numpy as np
from torch import nn

from gradserve_common.wire.modules.patches.authors import layers_of, undressed
from gradserve_common.wire.modules.patches.declarations import resolved

COMPILED = BuiltinFunctionType, MethodDescriptorType, np.ufunc, type(np.sum)
_PREFIX = re.compile("^_?(linalg|special|fft|sparse|nested)_")  # as torch.linalg.norm is linalg_norm


def is_another(name: str, value: Any, *, strictly: bool = False) -> bool:
    """Whether it is plainly something that goes by another name. `strictly`: or by this name in another place."""
    core = layers_of(value)[-1]
    if type(core) in (partial, partialmethod, MethodType):
        return label(core) != name
    if issubclass(type(core), nn.Module):  # a decorator may make a module of a function
        return "<locals>" not in type(core).__qualname__
    if type(core) in COMPILED:
        if name.startswith("__"):  # as `__neg__` is `neg`
            return name.strip("_") not in core.__name__
        own = core.__name__ if strictly else _PREFIX.sub("", core.__name__)
        return name.lstrip("_") not in (own.lstrip("_"), core.__name__.lstrip("_"))
    if type(core) is FunctionType or issubclass(type(core), type):
        found = undressed(resolved(core.__module__, core.__qualname__.split(".")))
        is_at_home = layers_of(found)[-1] is core and not _is_here(found, value, name)
        return is_at_home and (strictly or core.__name__.strip("_") != name.strip("_"))
    return False


def is_callable_object(value: object) -> bool:
    """Neither a function nor a class, as an operator of `torch.ops` is."""
    core = layers_of(value)[-1]
    return callable(core) and not (inspect.isroutine(core) or isinstance(core, (type, *COMPILED)))


def label(value: Any) -> str:
    is_named = type(value) in (FunctionType, MethodType, *COMPILED) or issubclass(type(value), type)
    return str(getattr(value, "__name__", "") if is_named else type(value).__name__)


def written_as(value: object) -> str:
    return value.__code__.co_qualname if type(value) is FunctionType else ""


def _is_here(found: object, value: object, name: str) -> bool:
    """Whether the place that a decorator's result is named after may be this very one."""
    return found is undressed(value) and label(found) == name and "<locals>" in written_as(found)
