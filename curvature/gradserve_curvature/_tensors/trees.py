"""Nested tuples, lists and mappings of tensors, whose leaves have paths such as `input/0`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from gradserve_curvature._errors import listed

Tree = Any


def leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, Tensor):
        yield path, tree
    elif isinstance(tree, Mapping | tuple | list):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(item, _below(path, key))


def map_leaves(change: Callable[[str, Tensor], Tensor], tree: Tree, path: str = "") -> Tree:
    """A tree of new containers, with every tensor changed and every other value kept."""
    if isinstance(tree, Tensor):
        return change(path, tree)
    if isinstance(tree, Mapping):
        return {key: map_leaves(change, item, _below(path, key)) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(change, item, _below(path, key)) for key, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else items if isinstance(tree, list) else tuple(items)
    return tree


def shaped_like(tree: Tree, values: Mapping[str, Tensor], path: str = "") -> Tree:
    """`values` in the nesting of `tree`. What has no value is left out of a mapping, and is None in a tuple."""
    if isinstance(tree, Mapping):
        entries = {key: shaped_like(item, values, _below(path, key)) for key, item in tree.items()}
        return {key: item for key, item in entries.items() if item is not None} or None
    if isinstance(tree, tuple | list):
        items = tuple(shaped_like(item, values, _below(path, key)) for key, item in enumerate(tree))
        return items if any(item is not None for item in items) else None
    return values.get(path)


def labelled(what: str, by_path: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By names for messages, such as `output` and `output/logits`."""
    return {f"{what}/{path}" if path else what: tensor for path, tensor in by_path.items()}


def describe(tree: Tree) -> str:
    """For messages, such as "a float32 tensor of shape (4, 3)"."""
    if isinstance(tree, Tensor):
        dtype = str(tree.dtype).removeprefix("torch.")
        return f"{'an' if dtype.startswith('i') else 'a'} {dtype} tensor of shape {tuple(tree.shape)}"
    if isinstance(tree, Mapping):
        return f"a mapping of {listed(tree)}"
    if isinstance(tree, tuple | list):
        return f"a {type(tree).__name__} of length {len(tree)}"
    return "None" if tree is None else f"a value of type {type(tree).__name__}"


def _below(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)
