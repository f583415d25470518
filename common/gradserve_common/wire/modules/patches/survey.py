"""Walks the libraries' code from where a model enters it, and lists the patches on the way.

The walk goes by names: code reaches each global that it mentions, and each attribute that it mentions of any module
or class in reach. That is more than will run, and far less than the libraries hold.
"""

import builtins
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from gradserve_common.wire.modules.origins import is_library
from gradserve_common.wire.modules.patches.authors import is_code, is_users, module_of, package_of, parts_of
from gradserve_common.wire.modules.patches.contents import (
    changed_attributes,
    changed_entries,
    code_in,
    is_registry,
    own_entries,
)
from gradserve_common.wire.modules.patches.declarations import Owner, scope_of
from gradserve_common.wire.modules.patches.originals import is_added, is_deleted, is_patch
from gradserve_common.wire.modules.patches.reach import NUMERICAL, holds_arithmetic, imported, is_frozen, mentions
from gradserve_common.wire.modules.patches.watch import Watch

Read = tuple[ModuleType, tuple[str, ...]]  # a module and a chain of its attributes, which is empty for all of them

_FOR_DISPLAY = {"__repr__", "__str__", "__format__", "print", "open", "input", "display", "get_ipython"}
# Python and torch call these, and a job's named losses call the rest.
_ALWAYS_CALLED = {"forward", "backward", "__call__", "__getitem__", "__getattr__", "__get__", "__enter__", "__exit__"}
_NAMED_LOSSES = "cross_entropy", "nll_loss", "mse_loss", "l1_loss", "binary_cross_entropy_with_logits"
_CONSTRUCTORS = "__new__", "__init__", "__post_init__"


@dataclass(frozen=True)
class Patch:
    """Of the attribute `name`; or, with `inside`, of the entry `name` in the dict at that path from `owner`."""

    owner: Any
    name: Any
    inside: tuple[str, ...] = ()


class Survey:
    def __init__(self, values: Iterable[Any], reads: Iterable[Read], names: Iterable[frozenset[str]]) -> None:
        """From the libraries' classes and functions that travel, and what the user's code reads and mentions."""
        self.patches: list[Patch] = []
        self.watch = Watch()
        self._users_names = set[str]().union(*names)
        self._mentioned = _ALWAYS_CALLED | self._users_names
        self._classes: list[type] = []
        self._seen: dict[int, object] = {}
        self._judged: set[tuple[int, str]] = set()
        self._whole: set[int] = set()
        self._sized: set[int] = set()
        self._followed: set[tuple[int, str]] = set()
        self._pending: list[object] = []

        self._judge_all(nn.functional)
        for value in (torch.Tensor, *values):
            if isinstance(value, type) and issubclass(value, nn.Module | torch.Tensor):
                self._enter_class(value)  # its instances travel, so its constructor does not run
            else:
                self._pending.append(value)
        for module, chain in (*reads, *((nn.functional, (name,)) for name in _NAMED_LOSSES)):
            self._read(module, chain)
        for name in self._users_names & vars(builtins).keys() - _FOR_DISPLAY:
            self._read(builtins, (name,))
        while self._pending or self._follow_members():
            while self._pending:
                self._visit(self._pending.pop())
        self.patches = [patch for patch in self.patches if self._matters(patch)]

    def _matters(self, patch: Patch) -> bool:
        """A member that nothing mentions may still be called by a string. Only the user's own is worth that doubt."""
        if patch.inside or not isinstance(patch.owner, type):
            return True
        is_called = patch.name in self._mentioned or patch.name.startswith("__")
        return patch.name not in _FOR_DISPLAY and (is_called or is_users(vars(patch.owner).get(patch.name)))

    def _read(self, module: ModuleType, chain: tuple[str, ...]) -> None:
        """The user's own code may read from any library."""
        if not chain:
            self._judge_all(module)
            return
        name, held = chain[0], vars(module)
        if holds_arithmetic(module.__name__):
            self._reach(module, name)
        elif name in held and is_code(held[name]):
            self.watch.add_entry(held, name)
            if is_users(held[name]) and name not in _FOR_DISPLAY:
                self.patches.append(Patch(module, name))
        if isinstance(inner := held.get(name), ModuleType) and is_library(inner.__name__):
            self._read(inner, chain[1:])

    def _reach(self, owner: Owner, name: str) -> None:
        if (id(owner), name) in self._followed:
            return
        self._followed.add((id(owner), name))
        self._judge(owner, name)
        value: Any = vars(owner).get(name)
        if is_registry(value) and not name.startswith("__"):
            self._enter_registry(owner, (name,), value, changed_entries(owner, name, value))
        elif type(value) in (list, set):
            self.watch.add_whole(value)
        elif not isinstance(value, Owner | FunctionType) and holds_arithmetic(module_of(value)):
            for attribute, held in getattr(value, "__dict__", {}).items():
                if is_registry(held) and not isinstance(value, nn.Module):
                    self._enter_registry(owner, (name, attribute), held, own_entries(value, held))
        self._pending.append(value)

    def _enter_registry(self, owner: Owner, path: tuple[str, ...], registry: Any, changed: Iterable[object]) -> None:
        self.patches += [Patch(owner, key, path) for key in changed]
        self.watch.add_whole(dict.values(registry))
        self._pending += [part for entry in dict.values(registry) for part in code_in(entry)]

    def _judge(self, owner: Owner, name: str) -> None:
        if (id(owner), name) in self._judged:
            return
        self._judged.add((id(owner), name))
        held = vars(owner)
        if name not in held:
            self._watch_size(owner)
            is_changed = is_deleted(owner, name)
        else:
            if id(owner) not in self._whole and (is_code(held[name]) or name not in scope_of(owner).variables):
                self.watch.add_entry(held, name)
            is_own = name in self._users_names and is_added(owner, name) and _may_be_added(name, held[name])
            is_changed = is_own or is_patch(owner, name, held[name])
        if is_changed:
            self.patches.append(Patch(owner, name))

    def _judge_all(self, owner: Owner) -> None:
        if id(owner) in self._whole or not holds_arithmetic(module_of(owner)):
            return
        scope = scope_of(owner)
        if scope.variables.isdisjoint(name for name, value in vars(owner).items() if not is_code(value)):
            self._whole.add(id(owner))
            self.watch.add_whole(vars(owner).values())
        else:
            self._watch_size(owner)
        for name in [*vars(owner), *sorted(scope.certain)]:
            if not name.startswith("__") or is_code(vars(owner).get(name)):
                self._judge(owner, name)

    def _watch_size(self, owner: Owner) -> None:
        if id(owner) not in self._sized:
            self._sized.add(id(owner))
            self.watch.add_size(vars(owner))

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, ModuleType):
            return
        self._seen[id(value)] = value
        self._pending += [part for part in parts_of(value) if is_code(part)]
        if isinstance(value, type):  # the user's own, too, may inherit its constructor
            for base in self._enter_class(value):
                for name in vars(base).keys() & _CONSTRUCTORS:
                    self._reach(base, name)
        elif not holds_arithmetic(module_of(value)) or package_of(value) in NUMERICAL:
            return
        elif type(value) is FunctionType:
            self._enter_function(value)
        else:
            self._enter_class(type(value))

    def _enter_class(self, cls: type) -> list[type]:
        bases = [base for base in cls.__mro__ if holds_arithmetic(module_of(base)) and not is_frozen(base)]
        for base in bases:
            if base not in self._classes:
                self._classes.append(base)
                self._judge_all(base)
        return bases

    def _follow_members(self) -> bool:
        for cls in self._classes:
            for name in sorted(self._mentioned.intersection(vars(cls)).difference(_CONSTRUCTORS)):
                if not name.startswith("__") or is_code(vars(cls)[name]):
                    self._reach(cls, name)
        return bool(self._pending)

    def _enter_function(self, function: FunctionType) -> None:
        self.watch.add_function(function)
        self.patches += [Patch(function, name) for name in changed_attributes(function)]
        home = sys.modules.get(module_of(function))
        if home is None or vars(home) is not function.__globals__:
            return
        names, imports = mentions(function.__code__)
        self._mentioned |= names
        modules = [home, *(imported(home, names) if imports else ())]
        for module in modules:
            for name in sorted(names & (vars(module).keys() | scope_of(module).certain)):
                if name.startswith("__"):
                    continue
                self._reach(module, name)
                inner = vars(module).get(name)
                if isinstance(inner, ModuleType) and inner not in modules and holds_arithmetic(inner.__name__):
                    modules.append(inner)


def _may_be_added(name: str, value: object) -> bool:
    """Libraries, too, add names that their text does not show. Those are mostly code under its own name."""
    if name.startswith("__"):
        return False
    if is_code(value):
        return name not in str(getattr(value, "__name__", name))
    return isinstance(value, int | float | str | list | dict | tuple | torch.Tensor)
