"""Copies of a model's outputs, by which a loss has partial derivatives even if one output is computed from another."""

import copy
from collections.abc import MutableMapping
from types import ModuleType

from torch import Tensor, nn

from gradserve_curvature._trees import Tree


def forked(output: Tree) -> tuple[Tree, list[Tensor]]:
    """The output in its own types, for the loss to read or change; and the tensors to differentiate the loss by."""
    forks: list[Tensor] = []
    seen: dict[int, Tree] = {}

    def fork(item: Tree) -> Tree:
        if id(item) not in seen:
            seen[id(item)] = item  # in case it holds itself
            seen[id(item)] = rebuilt(item)
        return seen[id(item)]

    def rebuilt(item: Tree) -> Tree:
        if isinstance(item, Tensor):
            if not item.requires_grad:
                return item
            forks.append(item.clone())
            return forks[-1].clone()
        if isinstance(item, tuple | list):
            items = [fork(it) for it in item]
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
        return {key: fork(value) for key, value in values.items() if fork(value) is not value}

    return fork(output), forks
