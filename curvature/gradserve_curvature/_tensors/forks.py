"""Copies of a model's outputs, by which a loss has partial derivatives even if one output is computed from another."""

import copy
from collections.abc import Callable, MutableMapping
from types import ModuleType

from torch import Tensor, nn

from gradserve_curvature._tensors.trees import Tree


def forked(output: Tree) -> tuple[Tree, list[Tensor]]:
    """The output in its own types, for the loss to read or change; and the tensors to differentiate the loss by."""
    forks: list[Tensor] = []

    def fork(tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        forks.append(tensor.clone())
        return forks[-1].clone()

    return with_tensors(fork, output), forks


def with_tensors(change: Callable[[Tensor], Tensor], output: Tree) -> Tree:
    """A twin of any object, in its own types, in which each tensor has been changed once."""
    seen: dict[int, Tree] = {}

    def twin_of(item: Tree) -> Tree:
        if id(item) not in seen:
            seen[id(item)] = item  # in case it holds itself
            seen[id(item)] = rebuilt(item)
        return seen[id(item)]

    def rebuilt(item: Tree) -> Tree:
        if isinstance(item, Tensor):
            return change(item)
        if isinstance(item, tuple | list):
            items = [twin_of(member) for member in item]
            return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
        if isinstance(item, nn.Module | ModuleType) or callable(item):
            return item
        entries = changed(item) if isinstance(item, MutableMapping) else {}
        names = [*getattr(item, "__dict__", ()), *getattr(item, "__dataclass_fields__", ())]
        attributes = changed({name: getattr(item, name) for name in names})
        twin = copy.copy(item) if entries or attributes else item
        for name, value in attributes.items():
            object.__setattr__(twin, name, value)  # a dataclass may be frozen
        for key, value in entries.items():
            twin[key] = value
        return twin

    def changed(values: MutableMapping[str, Tree]) -> dict[str, Tree]:
        return {key: twin_of(value) for key, value in values.items() if twin_of(value) is not value}

    return twin_of(output)
