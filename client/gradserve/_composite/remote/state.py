"""Writes into the local model what a remote pass has left in its copy."""

import operator
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradserve.errors import RequestError
from gradserve_common.wire.calls.objects import put_together
from gradserve_common.wire.calls.state import APPENDED, DELETED, LOST, WRITTEN, Change, holders_in, slots_of
from gradserve_common.wire.torch_internals import buffer_table
from gradserve_common.wire.trees import Unsendable


class State:
    def __init__(self, model: nn.Module, method: str | None) -> None:
        self.holders, self._method = holders_in(model, method), method

    def loosen(self) -> None:
        """Holders may keep tensors of the call's graph, in a cycle that Python cannot collect. So find them again."""
        self._model = weakref.ref(self.holders[0])
        self._ids, self.holders = list(map(id, self.holders)), []

    def apply(self, changes: list[Change], tensors: Sequence[Tensor], device: torch.device) -> None:
        holders = (self.holders or self._found_again()) if changes else []
        for number, place, event, layout in changes:
            if (holder := holders[number]) is None:
                continue
            is_holder = isinstance(place, dict) and "holder" in place
            key = holders[place["holder"]] if is_holder else put_together((), place, device)
            try:
                value = put_together(tensors, layout, device)
            except Unsendable:
                event, value = LOST, None
            if event == DELETED:
                with suppress(LookupError):
                    del _table(holder, key)[key]
            elif event == LOST:
                if (older := slots_of(holder).get(key)) is not None and not isinstance(older, OnTheWorker):
                    _table(holder, key)[key] = OnTheWorker(_place(holder, key), older)
            elif event == APPENDED:
                holder.append(value)
            elif not (event == WRITTEN and _write_into(slots_of(holder).get(key), value)):
                _set(_table(holder, key), key, value)

    def _found_again(self) -> list[Any]:
        model = self._model()
        present = {id(holder): holder for holder in (holders_in(model, self._method) if model is not None else ())}
        return [present.get(holder_id) for holder_id in self._ids]


def release_buffers(model: nn.Module) -> None:
    """A buffer with a graph is an earlier call's result, which a loss may still use. Write to a copy."""
    for table in map(buffer_table, model.modules()):
        table.update(
            {name: buffer.detach().clone() for name, buffer in table.items() if buffer is not None and buffer.grad_fn}
        )


class OnTheWorker:
    """In the place of an older value, which must not be read as this call's. It is saved and sent as that value."""

    def __init__(self, place: str, older: object) -> None:
        self._place, self._older = place, older

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._older], 0)

    def __repr__(self) -> str:
        return f"<{self._place}, which a remote call left on the worker>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Python's and torch's own questions
            raise AttributeError(name)
        self._fail()

    def _fail(self, *args: object, **kwargs: object) -> NoReturn:
        raise RequestError(
            f"{self._place} was set by a remote call, to an object that cannot come back from the worker. "
            "Compute what you need from it, such as a DEQ's jacobian_penalty(), in the model's forward."
        )

    __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __float__ = __int__ = _fail


def _table(holder: Any, key: object) -> Any:
    if isinstance(holder, dict | list | deque):
        return holder
    return buffer_table(holder) if isinstance(holder, nn.Module) and key in buffer_table(holder) else vars(holder)


def _set(table: Any, key: Any, value: object) -> None:
    if isinstance(table, list | deque) and key >= len(table):
        table.append(value)
    else:
        table[key] = value


def _write_into(older: object, value: Any) -> bool:
    """In place, as on the worker, so that all who hold it see the change."""
    if isinstance(older, set):
        older.clear()
        older.update(value)
        return True
    if not isinstance(older, Tensor) or older.shape != value.shape or value.requires_grad or not older.is_leaf:
        return False
    older.detach().copy_(value)
    return True


def _place(holder: object, key: object) -> str:
    return (
        f"{type(holder).__name__}[{key!r}]"
        if isinstance(holder, dict | list | deque)
        else f"{type(holder).__name__}.{key}"
    )
