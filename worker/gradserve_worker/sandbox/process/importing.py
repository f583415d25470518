"""Lets a job start with its libraries imported, and have the answer that it would have had by importing them itself.

A nursery imports what the last such job did. That is a guess, so the packages are kept out of `sys.modules`, and each
is handed over when the job imports it. If the job asks for them in another order, leaves one out, or has changed what
the import would have found, it starts again in a process that has imported nothing.
"""

import importlib
import os
import random
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_stack
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

from gradserve_worker.messages import MAX_IMPORTS, MODULE_NAME, Imports
from gradserve_worker.sandbox.process.surroundings import MOST_PATCHED, Surroundings, every_namespace

# Every import of a module that is not in `sys.modules` goes through its `_find_and_load`, however it was asked for.
MACHINERY: Any = importlib._bootstrap
ENVIRONMENT: Any = os.environ  # its `_data` has the bytes


@dataclass
class Library:
    """A package that a nursery has imported, with the packages that came with it."""

    name: str
    modules: dict[str, ModuleType] = field(default_factory=dict)
    variables: set[bytes] = field(default_factory=set)  # of the environment, that they read


@dataclass
class Ahead:
    names: list[str] = field(default_factory=list)
    libraries: deque[Library] = field(default_factory=deque)
    # Taken once, since reading copies pages. Looking through all takes longer than a job may add, so it is done only
    # for a library that the job has to import itself.
    most_patched: Surroundings = field(default_factory=lambda: Surroundings(MOST_PATCHED))
    everything: Surroundings = field(default_factory=lambda: Surroundings(every_namespace()))


def import_ahead(names: list[str]) -> Ahead:
    libraries: deque[Library] = deque()
    homes: dict[str, Library | None] = dict.fromkeys(map(_package, sys.modules))
    for name in names:
        if name.endswith("__main__"):
            raise ImportError(f"{name} is a program")
        if _is_new_library(name):
            libraries.append(Library(_package(name)))
        with _apart_from_the_job() as variables:
            importlib.import_module(name)
        latest = libraries[-1] if libraries else None
        if latest:
            latest.variables |= variables
        for package in set(map(_package, sys.modules)) - homes.keys() - sys.stdlib_module_names:
            homes[package] = latest
    ahead = Ahead(names, libraries)
    for name in list(sys.modules):
        if library := homes.get(_package(name)):
            library.modules[name] = sys.modules.pop(name)
    return ahead


class ImportWatch:
    """Hands over what was imported ahead, and notes what else could have been."""

    def __init__(self, ahead: Ahead, scratch: Path, start_again: Callable[[], NoReturn]) -> None:
        self._names, self._waiting = list(ahead.names), ahead.libraries
        self._most_patched, self._everything = ahead.most_patched, ahead.everything
        self._scratch, self._start_again = str(scratch), start_again
        self._find_and_load = MACHINERY._find_and_load
        self._importing: set[int] = set()  # the threads that are inside a library's import
        self._seconds, self._is_noting, self._is_settled = 0.0, True, False

    @contextmanager
    def watching(self, *, has_own_code: bool) -> Iterator[None]:
        self._is_noting = has_own_code  # any other job keeps its process, and so its imports
        self._variables = dict(ENVIRONMENT._data)
        self._seconds, self._is_settled = 0.0, False
        MACHINERY._find_and_load = self._import
        try:
            yield
        finally:
            MACHINERY._find_and_load = self._find_and_load
            self.settle()

    def settle(self) -> None:
        """After its first batch a job has made its imports. A wrong guess must not come to light hours later."""
        self._is_settled = True
        if self._waiting:
            self._start_again()

    def report(self) -> Imports:
        return Imports(names=self._names[:MAX_IMPORTS], seconds=self._seconds)

    def _import(self, name: str, *how: object) -> Any:
        if name in sys.modules or threading.get_ident() in self._importing or not self._is_installed(_package(name)):
            return self._find_and_load(name, *how)
        if any(_package(name) in library.modules for library in self._waiting):
            library = self._waiting.popleft()
            is_as_it_was = self._most_patched.are_as_they_were() and not _concern(
                self._changed_variables(), library.variables
            )
            if library.name != _package(name) or not is_as_it_was:
                self._start_again()
            sys.modules.update(library.modules)
            return self._import(name, *how)
        if not (self._is_noting and _is_new_library(name)):
            return self._import_now(name, how, could_be_ahead=True)
        started = time.monotonic()
        could_be_ahead = not self._is_settled and self._everything.are_as_they_were()
        module = self._import_now(name, how, could_be_ahead=could_be_ahead)
        if self._is_noting:
            self._everything = Surroundings(every_namespace())  # what a library patches is part of its import
            self._seconds = max(self._seconds, time.monotonic() - started)
        return module

    def _import_now(self, name: str, how: tuple[object, ...], *, could_be_ahead: bool) -> Any:
        started, known, changed = time.monotonic(), set(sys.modules), self._changed_variables()
        self._importing.add(threading.get_ident())
        try:
            with _apart_from_the_job() as variables:
                return self._find_and_load(name, *how)
        finally:
            self._importing.discard(threading.get_ident())
            for variable in self._changed_variables() - changed:  # by the library, not the job
                self._variables.pop(variable, None)
                if variable in ENVIRONMENT._data:
                    self._variables[variable] = ENVIRONMENT._data[variable]
            new = sys.modules.keys() - known
            # With `a.b` missing, `a` may still have come.
            if came := next((candidate for candidate in (name, _package(name)) if candidate in new), None):
                brought_the_jobs = any(self._is_the_jobs(sys.modules.get(imported)) for imported in new)
                # The list ends at the first that could not be ahead, since those after it may build on it.
                self._is_noting &= could_be_ahead and not _concern(changed, variables) and not brought_the_jobs
                if self._is_noting and re.fullmatch(MODULE_NAME, came):
                    self._names.append(came)
                    self._seconds += time.monotonic() - started

    def _changed_variables(self) -> set[bytes]:
        return {name for name, _ in self._variables.items() ^ dict(ENVIRONMENT._data).items()}

    def _is_installed(self, package: str) -> bool:
        spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        if not places:  # a library may have put it in `sys.modules` with no file, or under another name
            return any(package in library.modules for library in self._waiting)
        return not any(str(place).startswith(self._scratch) for place in places)

    def _is_the_jobs(self, module: object) -> bool:
        return type(module) is ModuleType and str(vars(module).get("__file__")).startswith(self._scratch)


class _NotingReads(dict[bytes, bytes]):
    def __init__(self, variables: dict[bytes, bytes]) -> None:
        super().__init__(variables)
        self.read: set[bytes] = set()
        self._listed: set[bytes] = set()

    def __iter__(self) -> Iterator[bytes]:
        """A library that copies them all, as fsspec does, is looking for those named after it."""
        callers = (_package(str(frame.f_globals.get("__name__"))) for frame, _ in walk_stack(sys._getframe(1)))
        library = next((name for name in callers if name not in sys.stdlib_module_names), "")
        self.read.add(f"{library.upper()}_".encode())
        self._listed = set(self.keys())
        return super().__iter__()

    def __getitem__(self, name: bytes) -> bytes:
        if name in self._listed:
            self._listed.remove(name)
        else:
            self.read.add(name)
        return super().__getitem__(name)


@contextmanager
def _apart_from_the_job() -> Iterator[set[bytes]]:
    """An import draws from generators of its own, and not the job's. Gives the variables that it reads."""
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    variables = ENVIRONMENT._data
    noting = ENVIRONMENT._data = _NotingReads(variables)
    try:
        yield noting.read
    finally:
        ENVIRONMENT._data = variables
        variables.clear()
        variables.update(noting.items())
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        torch.set_rng_state(generators[2])


def _concern(changed: set[bytes], read: set[bytes]) -> bool:
    """An entry of `read` that ends in `_` stands for all that begin so."""
    prefixes = tuple(name for name in read if name.endswith(b"_"))
    return any(name in read or name.startswith(prefixes) for name in changed)


def _package(name: str) -> str:
    return name.partition(".")[0]


def _is_new_library(name: str) -> bool:
    return _package(name) not in sys.modules and _package(name) not in sys.stdlib_module_names
