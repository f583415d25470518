"""How much memory a function keeps alive, through the tensors and the graphs that it refers to.

Hooks on saved tensors could count them as they are made, but would displace the user's own, and checkpoints'.
"""

import gc
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradserve_curvature._torch_internals import (
    SavedTensor,
    function_of,
    incoming_gradients,
    is_zeros_shorthand,
    packed_fields,
)

NODE_BYTES = 1024  # a generous guess at a node, with its edges and the headers of its tensors


class Footprint(NamedTuple):
    bytes: int
    is_self_contained: bool
    """No Python code but our own rules runs in its backward passes, so that they cannot call the model again."""


def footprint(root: object, shared: Iterable[object]) -> Footprint:
    """What `root` holds, beyond modules and the `shared` objects. Tensors with one storage count once."""
    seen = {id(item): item for item in shared}  # held, so that no id is used again
    counted = {key for item in seen.values() if isinstance(item, Tensor) for key, _ in _storages(item)}
    waiting: list[Any] = [root]
    total, is_self_contained = 0, True
    while waiting:
        item = waiting.pop()
        if item is None or id(item) in seen or isinstance(item, type | ModuleType | FrameType | nn.Module):
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            for key, size in _storages(item):
                total += 0 if key in counted else size
                counted.add(key)
            waiting += [item.grad_fn, vars(item)]
        elif isinstance(item, SavedTensor):
            is_self_contained &= item.unpack_hook is None  # type: ignore[attr-defined]
            waiting += [item.data, item.unpack_hook]  # type: ignore[attr-defined]
        elif hasattr(type(item), "next_functions"):
            total += NODE_BYTES + _hidden_bytes(item)
            is_self_contained &= not _runs_foreign_code(item)
            waiting += [*(node for node, _ in item.next_functions), *_saved_by(item)]
        elif isinstance(item, FunctionType):
            waiting += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            waiting += gc.get_referents(item)
    return Footprint(total, is_self_contained)


def _storages(tensor: Tensor) -> Iterator[tuple[object, int]]:
    try:
        storage = tensor.untyped_storage()
        yield (tensor.device, storage.data_ptr()), storage.nbytes()
    except RuntimeError:  # sparse or opaque
        if not is_zeros_shorthand(tensor):
            yield id(tensor), tensor.numel() * tensor.element_size()


def _saved_by(node: Any) -> Iterator[object]:
    for name in packed_fields(node):
        try:
            yield getattr(node, name)
        except RuntimeError:  # already freed
            continue
    yield getattr(node, "__dict__", None)
    yield getattr(node, "variable", None)
    yield node.metadata


def _hidden_bytes(node: Any) -> int:
    """An operation in place on a view is wrapped, out of sight. It saves two operands at most, as a rule."""
    if type(node).__name__ != "CopySlices":
        return 0
    base = incoming_gradients(node)[0]
    size: int = torch.Size(base.shape).numel() * base.dtype.itemsize
    return 2 * size


def _runs_foreign_code(node: Any) -> bool:
    function = function_of(node)
    return isinstance(node, BackwardCFunction) and not function.__module__.startswith("gradserve_curvature.")
