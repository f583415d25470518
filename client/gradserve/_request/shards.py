"""Cuts tensors by name into files, so that a change to some of them leaves the other files as they were."""

from collections.abc import Iterator, Mapping
from typing import Any

from gradserve._request.payloads import SMALL_BYTES

ALONE_FROM_BYTES = SMALL_BYTES // 2
GROUP_BYTES = SMALL_BYTES * 3 // 4  # with its header, a group still fits inside the job's own request


def is_worth_cutting(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    if not all(isinstance(name, str) and hasattr(item, "itemsize") for name, item in value.items()):
        return False
    return sum(map(_size, value.values())) > GROUP_BYTES


def cut(tensors: Mapping[str, Any]) -> Iterator[tuple[str | None, Any]]:
    """A large tensor with its name, or None with a mapping of small ones.

    The name stays out of a large tensor's file, so that wrapping a model or adding an adapter does not change it.
    """
    group: dict[str, Any] = {}
    room = GROUP_BYTES
    for name, tensor in tensors.items():
        size = _size(tensor)
        if size >= ALONE_FROM_BYTES:
            yield name, tensor
            continue
        if size > room:
            yield None, group
            group, room = {}, GROUP_BYTES
        group[name] = tensor
        room -= size
    if group:
        yield None, group


def _size(array: Any) -> int:
    """As it is sent: a sparse tensor, which has no `nbytes`, travels dense."""
    return int(array.itemsize * (array.numel() if hasattr(array, "numel") else array.size))
