"""The flags by which a layer remembers that it has run, wherever it keeps them."""

from collections.abc import Callable, Iterator
from functools import partial
from types import CellType
from typing import Any

from torch import nn

from gradserve_curvature._model_state.reachable import MISSING, Reachable, read

Undo = Callable[[], object]


def is_a_flag(value: object) -> bool:
    return isinstance(value, bool | int | str)


def is_raised(before: object, now: object) -> bool:
    if is_a_flag(before) or is_a_flag(now):
        return type(before) is not type(now) or before != now
    return before is None and now is not None


class Flags(Reachable):
    """In containers, other objects, classes, closures and globals."""

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__(modules)
        self._tables = [(table, dict(table)) for table in (*self._mappings, *self._empty) if isinstance(table, dict)]
        self._lists = [
            (items, list(items)) for items in (*self._collections, *self._empty) if isinstance(items, list | set)
        ]
        self._globals = [
            (namespace, name, namespace.get(name))
            for (_, name), namespace in self._entries.items()
            if isinstance(namespace, dict)
        ]
        self._values = [(owner, name, read(owner, name)) for owner, name in self._attributes]
        self._values += [
            (kind, name, flag) for kind in self._users_classes for name, flag in vars(kind).items() if is_a_flag(flag)
        ]
        self._scalars = [(tensor, tensor.clone()) for tensor in self.tensors if _is_a_plain_scalar(tensor)]

    def raised(self) -> Iterator[tuple[str, Undo]]:
        """Each that has changed, by some name, with the way to put it back."""
        for table, before in self._tables:
            for key, now in table.items():
                if is_raised(before.get(key, MISSING), now):
                    yield (
                        str(key),
                        partial(table.__setitem__, key, before[key]) if key in before else partial(table.pop, key),
                    )
        for items, listed in self._lists:
            if [*filter(is_a_flag, items)] != [*filter(is_a_flag, listed)]:
                yield f"a {type(items).__name__}", partial(_refill, items, listed)
        for namespace, name, value in self._globals:
            if is_raised(value, namespace.get(name)):
                yield name, partial(namespace.__setitem__, name, value)
        for owner, name, value in self._values:
            if is_raised(value, read(owner, name)):
                yield "a closure" if isinstance(owner, CellType) else name, partial(setattr, owner, name, value)
        for scalar, copy in self._scalars:
            if not scalar.equal(copy):
                yield "a tensor", partial(scalar.copy_, copy)


def _is_a_plain_scalar(tensor: Any) -> bool:
    return type(tensor).__name__ == "Tensor" and tensor.numel() == 1 and not (tensor.requires_grad or tensor.is_meta)


def _refill(items: Any, values: list[object]) -> None:
    items.clear()
    (items.update if isinstance(items, set) else items.extend)(values)
