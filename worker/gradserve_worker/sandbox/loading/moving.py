"""Moves a model that was built here, with all that `Module.to` leaves behind: plain tensors, globals, devices."""

from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_common.wire.modules.functions import closure_of
from gradserve_common.wire.modules.placement import Placement
from gradserve_common.wire.modules.stale import StaleTensor
from gradserve_common.wire.modules.steps import names_a_device
from gradserve_common.wire.torch_internals import hook_table, wrap_as
from gradserve_worker.sandbox.torch_internals import can_take_data_of

_ATOMS = {type(None), bool, int, float, bytes}


class Mover:
    """Visits each object once, so that what was shared stays shared."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._moved: dict[int, tuple[object, object]] = {}  # holding the original keeps its id its own
        self._users_modules: set[str] = set()

    def move(self, root: object, namespaces: Iterable[dict[str, Any]]) -> None:
        """Change in place what `root` and these globals of the user's hold."""
        namespaces = list(namespaces)
        self._users_modules.update(namespace["__name__"] for namespace in namespaces)
        self._visit("model", root)
        for namespace in namespaces:
            self._visit_entries(namespace)

    def _visit(self, name: object, value: Any) -> Any:
        if type(value) is str:
            return self._placement.device_name(str(name)) if names_a_device(name, value) else value
        if type(value) in _ATOMS or (isinstance(value, dict) and not value):
            return value
        if id(value) not in self._moved:
            self._moved[id(value)] = value, value  # for what refers back to it
            self._moved[id(value)] = value, self._replacement(name, value)
        return self._moved[id(value)][1]

    def _replacement(self, name: object, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(name, value)
        if isinstance(value, torch.device):
            return self._placement.device
        if isinstance(value, tuple):
            items = [self._visit(name, item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(value, "_make", tuple)(items)
        elif isinstance(value, list):
            value[:] = [self._visit(name, item) for item in value]
        elif isinstance(value, dict):
            self._visit_entries(value)
        elif isinstance(value, staticmethod | classmethod):
            self._visit(name, value.__func__)
        elif isinstance(value, partial):
            self._visit(name, (value.func, value.args, value.keywords))
        elif isinstance(value, nn.Module | Namespace | SimpleNamespace) or self._is_users(value):
            self._visit_members(value)
        return value

    def _is_users(self, value: object) -> bool:
        owner = value if isinstance(value, type | FunctionType) else type(value)
        return owner.__module__ in self._users_modules

    def _visit_members(self, value: Any) -> None:
        if isinstance(value, type):
            for name, member in list(vars(value).items()):
                if not name.startswith("__") and (moved := self._visit(name, member)) is not member:
                    setattr(value, name, moved)
        elif isinstance(value, FunctionType):
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            for name, enclosed in closure_of(value).items():
                cells[name].cell_contents = self._visit(name, enclosed)
            value.__defaults__ = self._visit("a default", value.__defaults__)
            self._visit_entries(value.__kwdefaults__ or {})
        else:
            self._visit_entries(getattr(value, "__dict__", {}))
            if isinstance(value, nn.DataParallel):
                value.device_ids = []  # which makes it call its module directly

    def _visit_entries(self, entries: dict[Any, Any]) -> None:
        for key, value in list(entries.items()):
            if not (type(key) is str and key.startswith("__")) and (moved := self._visit(key, value)) is not value:
                entries[key] = moved

    def _tensor(self, name: object, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return tensor
        values = tensor.data
        placed = self._placement.place(values)
        if placed is values:
            return tensor
        if not tensor.is_leaf:
            return StaleTensor.of(placed, str(name))
        if can_take_data_of(tensor, placed):
            tensor.data = placed  # the same object, for whatever holds it out of our sight
            return tensor
        moved = wrap_as(type(tensor), placed, tensor.requires_grad)
        vars(moved).update(vars(tensor))
        for hook in (hook_table(tensor) or {}).values():
            moved.register_hook(hook)
        return moved
