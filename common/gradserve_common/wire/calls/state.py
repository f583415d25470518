"""What a pass leaves behind in a model, such as an auxiliary loss in an attribute, or an activation in a hook's dict.

A holder is a module, a dict, a list or a plain object. Both sides have the same list of them, so a change names its
holder by number, and a worker's answer can reach nothing else.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.wire.calls.objects import holds_data, take_apart
from gradserve_common.wire.modules.functions import closure_of
from gradserve_common.wire.modules.origins import is_library, is_library_function
from gradserve_common.wire.modules.rebuild import HOOK_TABLES
from gradserve_common.wire.torch_internals import buffer_table, hook_table, version_of

# A holder's number, a key's layout, what happened there, and the new value's layout.
Change = tuple[int, Any, str, Any]
SET, APPENDED, DELETED = "set", "appended", "deleted"
WRITTEN, LOST = "written", "lost"  # in place; and to a value that cannot come back

_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_ATOMS = {bool, int, float, str, type(None), nn.Parameter}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def holders_in(model: nn.Module, method: str | None = None) -> list[Any]:
    """Also those that the user's hooks, each `forward` and this `method` reach through closures and globals."""
    holders: list[Any] = []
    seen: dict[int, object] = {}
    pending: list[Any] = [None if method is None else getattr(model, method, None), model]
    while pending:
        if type(node := pending.pop()) in _ATOMS or id(node) in seen:
            continue
        seen[id(node)] = node
        if isinstance(node, nn.Module | dict | list | deque) or (holds_data(type(node)) and hasattr(node, "__dict__")):
            holders.append(node)
            pending += slots_of(node).values()
        pending += _reached_by(node)
    return holders


def slots_of(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, list | deque):
        return dict(enumerate(holder))
    if not isinstance(holder, nn.Module):
        return dict(vars(holder))
    attributes = vars(holder)
    names = sorted(attributes.keys() - _BOOKKEEPING)
    if isinstance(holder, nn.RNNBase):  # its private lists only mirror its parameters
        names = [name for name in names if not name.startswith("_")]
    return {name: attributes[name] for name in names}


class StateWatch:
    """On the worker: notes what the holders hold now, to tell later what has changed."""

    def __init__(self, holders: Sequence[Any]) -> None:
        self._holders = {number: holder for number, holder in enumerate(holders) if holder is not None}
        self._hooks = self._count_hooks()
        self._before = {
            number: {key: (value, _stamp(value)) for key, value in (slots_of(holder) | _in_graph(holder)).items()}
            for number, holder in self._holders.items()
        }

    def changes(self, tensors: list[Tensor]) -> tuple[list[Tensor], list[Change]]:
        """These tensors and then those of the changes, and the changes."""
        changes: list[Change] = []
        # Hooks stay on the worker, so a flag that says that they have been added must stay too.
        keeps_flags = self._hooks != self._count_hooks()
        for number, key, event, value in self._differences():
            if keeps_flags and value is True and isinstance(self._holders[number], nn.Module):
                continue
            with suppress(JobFailure):  # a key that cannot come back, such as a module: nothing at home has it
                place = self._layout_of_key(key)
                try:
                    tensors, layout = take_apart(value, tensors)
                except JobFailure:
                    event, layout = LOST, None
                changes.append((number, place, event, layout))
        return tensors, changes

    def _layout_of_key(self, key: object) -> Any:
        for number, holder in self._holders.items() if isinstance(key, nn.Module) else ():
            if holder is key:
                return {"holder": number}
        tensors, layout = take_apart(key)
        if tensors:
            raise JobFailure("invalid_model", "A tensor is a key.", "")
        return layout

    def _differences(self) -> Iterator[tuple[int, Any, str, Any]]:
        for number, holder in self._holders.items():
            before, now = self._before[number], slots_of(holder)
            gone = [key for key in reversed(before) if key not in now and key not in _buffers(holder)]
            yield from ((number, key, DELETED, None) for key in gone)
            for key, value in (now | _in_graph(holder)).items():
                if key not in before and isinstance(holder, list | deque):
                    yield number, key, APPENDED, value
                elif key not in before or before[key][0] is not value:
                    yield number, key, SET, value
                elif before[key][1] != _stamp(value):
                    yield number, key, WRITTEN, value

    def _count_hooks(self) -> int:
        modules = [vars(holder) for holder in self._holders.values() if isinstance(holder, nn.Module)]
        return sum(len(attributes.get(table, ())) for attributes in modules for table in HOOK_TABLES)


def checksums(parameters: Iterable[Tensor]) -> list[tuple[int, str]]:
    """These show a write through `.data`, which no version counts: the sum of the bits, and the sum of the values."""
    sums = []
    for parameter in parameters:
        values = parameter.detach().to_dense()
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        bits = values.view(_INTEGERS[values.itemsize])
        sums.append((bits.sum(dtype=bits.dtype), (values if values.itemsize > 1 else bits).sum()))
    return [(int(bits), repr(total.item())) for bits, total in sums]


def _reached_by(node: Any) -> list[Any]:
    if isinstance(node, nn.Module):
        hooks = [hook for table in HOOK_TABLES for hook in vars(node).get(table, {}).values()]
        hooks += [hook for weight in node.parameters(recurse=False) for hook in (hook_table(weight) or {}).values()]
        return [*node.children(), *hooks, type(node).forward]
    if isinstance(node, FunctionType) and not is_library_function(node):
        read = [node.__globals__.get(name) for name in node.__code__.co_names]
        return [*read, *closure_of(node).values(), *(node.__defaults__ or ())]
    if isinstance(node, MethodType):
        return [node.__self__, node.__func__]
    if isinstance(node, partial):
        return [node.func, *node.args, *node.keywords.values()]
    if callable(node) and not isinstance(node, type) and not is_library(type(node).__module__):
        return [type(node).__call__]
    return list(node) if isinstance(node, tuple) else []


def _buffers(holder: object) -> dict[str, Any]:
    return buffer_table(holder) if isinstance(holder, nn.Module) else {}


def _in_graph(holder: object) -> dict[str, Tensor]:
    """A job returns its buffers without their graph."""
    return {
        name: buffer for name, buffer in _buffers(holder).items() if buffer is not None and buffer.grad_fn is not None
    }


def _stamp(value: object) -> object:
    """What shows a change in place, of a value that is no holder. Parameters come home by another way."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and not value.is_inference():
        return version_of(value)
    return frozenset(value) if type(value) is set else None
