"""Objects that hold tensors, as those tensors and a layout in JSON.

A worker's answer is never unpickled. A layout names only classes that the client has loaded, and of those only kinds
that hold data.
"""

import copy
import dataclasses
import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.wire.modules.origins import is_library
from gradserve_common.wire.trees import Unsendable

DATA_MODULES = ("torch.distributions.", "transformers.cache_utils")
CURE = "Return tensors, numbers and strings, in tuples, lists, dicts, dataclasses or classes of your own."


def map_tensors(change: Callable[[Tensor], Tensor], root: Any) -> Any:
    """A copy with each tensor changed. What was one object is still one, and what holds no tensor is not copied."""
    seen: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if id(node) not in seen:
            seen[id(node)] = node  # for what refers back to it
            seen[id(node)] = changed(node)
        return seen[id(node)]

    def changed(node: Any) -> Any:
        if isinstance(node, Tensor):
            return change(node)
        if not holds_data(type(node)):
            return node
        items, attributes = _contents(node)
        new_items, new_attributes = (
            {key: visit(member) for key, member in part.items()} for part in (items, attributes)
        )
        old, new = (*items.values(), *attributes.values()), (*new_items.values(), *new_attributes.values())
        if all(a is b for a, b in zip(old, new, strict=True)):
            return node
        return _filled(copy.copy(node) if isinstance(node, dict) else type(node), new_items, new_attributes)

    return visit(root)


def take_apart(root: Any, known: Sequence[Tensor] = ()) -> tuple[list[Tensor], Any]:
    """Its tensors, after those already `known`, and its layout."""
    tensors = list(known)
    numbers = {id(tensor): number for number, tensor in enumerate(tensors)}

    def visit(node: Any, path: str, above: tuple[int, ...]) -> Any:
        if isinstance(node, Tensor):
            if numbers.setdefault(id(node), len(tensors)) == len(tensors):
                tensors.append(node)
            return {"tensor": numbers[id(node)]}
        if isinstance(node, Enum):
            return {"member": [_name_of(type(node)), node.name]}
        if type(node) is np.ndarray and node.dtype.kind in "biufc":
            return {"array": visit(torch.from_numpy(node.copy()), path, above)}
        if type(node) is set:
            return {"set": [visit(member, path, above) for member in node]}
        if isinstance(node, np.generic):
            node = node.item()
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, torch.dtype):
            return {"dtype": str(node).removeprefix("torch.")}
        if isinstance(node, torch.device):
            return {"device": None}
        if isinstance(node, type) and holds_data(node):
            return {"class": _name_of(node)}
        if not holds_data(type(node)) or id(node) in above:
            fault = "refers back to what holds it" if id(node) in above else f"is a {type(node).__name__}"
            raise JobFailure("invalid_model", f"The model's {path} {fault}, which cannot come back.", CURE)
        above = (*above, id(node))
        parts = [
            [[visit(key, path, above), visit(member, f"{path}/{key}", above)] for key, member in part.items()]
            for part in _contents(node)
        ]
        return {"object": [_name_of(type(node)), *parts]}

    return tensors, visit(root, "output", ())


def put_together(tensors: Sequence[Tensor], layout: Any, device: torch.device) -> Any:
    """The inverse of `take_apart`."""

    def visit(node: Any) -> Any:
        match node:
            case {"tensor": number}:
                return tensors[number]
            case {"array": tensor}:
                return visit(tensor).detach().cpu().numpy()
            case {"set": members}:
                return set(map(visit, members))
            case {"member": [name, member]}:
                return _class_named(name, lambda cls: issubclass(cls, Enum))[member]
            case {"dtype": name} if isinstance(vars(torch).get(name), torch.dtype):
                return getattr(torch, name)
            case {"device": _}:
                return device
            case {"class": name}:
                return _class_named(name, holds_data)
            case {"object": [name, *parts]}:
                items, attributes = ({visit(key): visit(member) for key, member in part} for part in parts)
                return _filled(_class_named(name, holds_data), items, attributes)
        return node

    return visit(layout)


def holds_data(cls: type) -> bool:
    if issubclass(cls, nn.Module | Tensor | type | Enum):
        return False
    if issubclass(cls, tuple | list | dict | UserDict | SimpleNamespace) or dataclasses.is_dataclass(cls):
        return True
    is_plain = cls.__new__ is object.__new__ and cls.__dictoffset__ != 0
    return is_plain and (cls.__module__.startswith(DATA_MODULES) or not is_library(cls.__module__))


def _contents(node: Any) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Its items, and its attributes."""
    items = dict(enumerate(node)) if isinstance(node, tuple | list) else dict(node) if isinstance(node, dict) else {}
    attributes = dict(getattr(node, "__dict__", {}))
    if dataclasses.is_dataclass(node):  # it may have slots
        attributes |= {
            entry.name: getattr(node, entry.name) for entry in dataclasses.fields(node) if hasattr(node, entry.name)
        }
    return items, attributes


def _filled(start: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """From a class, or a dict to overwrite. No `__init__` runs: what it computed is among the attributes."""
    made: Any
    if not isinstance(start, type):
        made = start
    elif issubclass(start, tuple):
        is_builtin = start is torch.Size or start.__module__ == "torch.return_types"
        made = start(list(items.values())) if is_builtin else tuple.__new__(start, items.values())
    else:
        made = start.__new__(start)
    if isinstance(made, list):
        list.extend(made, items.values())
    elif isinstance(made, dict):
        for key, item in items.items():
            (OrderedDict if isinstance(made, OrderedDict) else dict).__setitem__(made, key, item)
    if hasattr(made, "__dict__") and not dataclasses.is_dataclass(made):
        vars(made).update(attributes)
    else:
        for name, value in attributes.items():
            object.__setattr__(made, name, value)
    return made


def _name_of(cls: type) -> list[str]:
    return [cls.__module__, cls.__qualname__]


def _class_named(name: list[str], is_allowed: Callable[[type], bool]) -> Any:
    module, qualified = name
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type) or _name_of(found) != name:
        found = _latest_class_named(name)
    if found is None or not is_allowed(found):
        raise Unsendable(f"The model's output holds a {module}.{qualified}, which cannot be made here. {CURE}")
    return found


def _latest_class_named(name: list[str]) -> type | None:
    """For a class that no module lists, such as one that a function defines."""
    found, classes = None, [object]
    for cls in classes:
        classes += [subclass for subclass in type.__subclasses__(cls) if subclass.__base__ is cls]
        if cls.__qualname__ == name[1] and cls.__module__ == name[0]:
            found = cls
    return found
