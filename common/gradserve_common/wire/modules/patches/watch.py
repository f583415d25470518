"""Notices, in a few microseconds, that something which a survey looked at has changed since."""

import operator
from collections.abc import Mapping, Sized
from types import FunctionType
from typing import Any

_FUNCTION_PARTS = operator.attrgetter("__code__"), operator.attrgetter("__defaults__")


class Watch:
    def __init__(self) -> None:
        self._tables: list[Mapping[Any, Any]] = []
        self._keys: list[object] = []
        self._values: list[object] = []
        self._wholes: list[Any] = []  # live views, and lists
        self._contents: list[list[object]] = []
        self._sized: list[Sized] = []
        self._sizes: list[int] = []
        self._functions: list[FunctionType] = []
        self._parts: tuple[list[object], ...] = [], []

    def add_entry(self, table: Mapping[Any, Any], key: object) -> None:
        self._tables.append(table)
        self._keys.append(key)
        self._values.append(table[key])

    def add_whole(self, live: Any) -> None:
        self._wholes.append(live)
        self._contents.append(list(live))

    def add_size(self, table: Sized) -> None:
        self._sized.append(table)
        self._sizes.append(len(table))

    def add_function(self, function: FunctionType) -> None:
        self._functions.append(function)
        for seen, read in zip(self._parts, _FUNCTION_PARTS, strict=True):
            seen.append(read(function))
        if function.__kwdefaults__:
            self.add_whole(function.__kwdefaults__.values())
            self.add_entry(_Attributes(function), "__kwdefaults__")

    def is_unchanged(self) -> bool:
        """Lists compare their items by identity first, so `==` runs only on one that was replaced."""
        try:
            return (
                list(map(len, self._sized)) == self._sizes
                and list(map(operator.getitem, self._tables, self._keys)) == self._values
                and list(map(list, self._wholes)) == self._contents
                and tuple(list(map(read, self._functions)) for read in _FUNCTION_PARTS) == self._parts
            )
        except Exception:  # a name is gone, or its new value is an array
            return False


class _Attributes(dict[str, Any]):
    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __missing__(self, name: str) -> Any:
        return getattr(self._owner, name)
