"""Copies of what a module keeps in its attributes, deep enough that later writes do not reach them."""

import copy
import random
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from dataclasses import is_dataclass
from types import NoneType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

SCALARS = frozenset({NoneType, bool, int, float, complex, str, bytes})
# A larger container or tensor is shared. If it changes, the fingerprints show that.
MOST_ITEMS = 1024
DEEPEST = 6


def without_history(tensor: Tensor) -> Tensor:
    """Its graph may lead back to whoever keeps it, in a cycle that Python cannot collect."""
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()


class Copier:
    """What two attributes share, their copies share too."""

    def __init__(self, weights: dict[int, Tensor] | None = None, clones_tensors: bool = True) -> None:
        self._made: dict[int, Any] = dict(weights or {})
        self._clones_tensors = clones_tensors

    def __call__(self, value: Any, depth: int = 0) -> Any:
        if type(value) in SCALARS or (type(value) is tuple and SCALARS.issuperset(map(type, value))):
            return value
        if id(value) not in self._made:
            self._made[id(value)] = self._copy(value, depth + 1) if depth < DEEPEST else value
        return self._made[id(value)]

    def _copy(self, value: Any, depth: int) -> Any:
        kind: Any = type(value)
        if isinstance(value, Tensor):
            is_small = kind is Tensor and not value.requires_grad and value.numel() <= MOST_ITEMS
            return value.clone() if is_small and self._clones_tensors else without_history(value)
        if kind in (list, tuple, set, deque, dict, OrderedDict, defaultdict):
            return self._container(value, depth) if len(value) <= MOST_ITEMS else value
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return kind(*(self(item, depth) for item in value))
        if is_generator(value):
            return copy.deepcopy(value)
        if kind.__module__ == "numpy" and kind.__name__ == "ndarray":
            return value.copy() if value.size <= MOST_ITEMS else value
        if is_record(value):
            twin = object.__new__(kind) if kind.__new__ is object.__new__ else copy.copy(value)
            vars(twin).update({name: self(item, depth) for name, item in vars(value).items()})
            return twin
        return value

    def _container(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict):
            twin = value.copy()
            twin.update({key: self(item, depth) for key, item in value.items()})
            return twin
        if isinstance(value, set):
            return value.copy()
        items = [self(item, depth) for item in value]
        return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)


def is_generator(value: object) -> bool:
    kind = type(value)
    of_numpy = kind.__module__.startswith("numpy.random") and kind.__name__ in ("Generator", "RandomState")
    return of_numpy or kind in (torch.Generator, random.Random)


def is_record(value: Any) -> bool:
    """An object that is only its fields, such as a configuration."""
    kind: Any = type(value)
    if callable(value) or isinstance(value, nn.Module) or kind.__module__.startswith(("gradserve_", "torch.")):
        return False
    if not hasattr(value, "__dict__") or hasattr(kind, "__del__") or hasattr(kind, "__slots__"):
        return False
    if is_dataclass(value):
        return not kind.__dataclass_params__.frozen
    if kind in (SimpleNamespace, Namespace):
        return True
    # An object with no fields may be a sentinel, which is known by its identity.
    fields = vars(value).values()
    is_plain = bool(fields) and all(type(field) in SCALARS or isinstance(field, Tensor) for field in fields)
    return is_plain and kind.__new__ is object.__new__
