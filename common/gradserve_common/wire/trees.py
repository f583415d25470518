"""Nested tuples, lists and mappings of tensors, and their flat names: `input/0`, `target/box`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Tree = Any  # a tensor, a plain value, or a tuple, list or mapping of trees
Layout = dict[str, Any]  # a tree as JSON, with each tensor replaced by its flat name

BARE = "tensor"  # the name of a tensor that is the whole tree
LONG_DOUBLES = "gG"  # numpy's codes for the number types that torch lacks


class Unsendable(ValueError):
    """Something cannot travel to a worker. The message names it and says what to do."""


def flatten(tree: Tree) -> tuple[dict[str, Tensor], Layout]:
    tensors: dict[str, Tensor] = {}

    def visit(node: Tree, path: tuple[str, ...]) -> Layout:
        if isinstance(node, np.generic):
            node = node.item()
        if isinstance(node, np.ndarray) and node.dtype.kind in "biufc" and node.dtype.char not in LONG_DOUBLES:
            node = torch.from_numpy(np.array(node, dtype=node.dtype.newbyteorder("="), order="C"))
        if isinstance(node, Tensor):
            name = "/".join(path) or BARE
            while name in tensors or name == "__metadata__":
                name += "'"
            tensors[name] = node
            return {"tensor": name}
        if isinstance(node, Mapping) and all(isinstance(key, str | int) for key in node):
            return {"dict": [[key, visit(value, (*path, str(key)))] for key, value in node.items()]}
        if isinstance(node, tuple | list):
            items = [visit(item, (*path, str(index))) for index, item in enumerate(node)]
            return {"list" if isinstance(node, list) else "tuple": items}
        if node is None or isinstance(node, bool | int | float | str):
            return {"value": node}
        raise Unsendable(
            f"{'/'.join(path) or 'it'} is a {type(node).__name__}, which cannot be sent. "
            "Use tensors, arrays, numbers and strings, in tuples, lists and mappings."
        )

    return tensors, visit(tree, ())


def rebuild(tensors: Mapping[str, Tensor], layout: Layout) -> Tree:
    """The inverse of `flatten`."""
    ((form, content),) = layout.items()
    if form == "tensor":
        return tensors[content]
    if form == "dict":
        return {key: rebuild(tensors, item) for key, item in content}
    if form == "value":
        return content
    items = [rebuild(tensors, item) for item in content]
    return items if form == "list" else tuple(items)


def nest(flat: Mapping[str, Any]) -> Tree:
    """The tree that flat names describe by themselves: keys 0, 1, … make a tuple, and others a mapping."""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        head, _, rest = name.partition("/")
        groups.setdefault(head, {})[rest] = value
    for head, group in groups.items():
        if "" in group and len(group) > 1:
            raise ValueError(f"{head!r} is both a tensor and a group of tensors")
    nested = {head: group[""] if "" in group else nest(group) for head, group in groups.items()}
    positions = [str(index) for index in range(len(nested))]
    return tuple(nested[key] for key in positions) if nested and set(nested) == set(positions) else nested
