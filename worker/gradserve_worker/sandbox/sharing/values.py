"""Work in progress as a file of tensors. It holds no pickle, so reading one runs nothing."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor

from gradserve_common.wire import tensors
from gradserve_common.wire.trees import Tree
from gradserve_curvature.hosting import ReadOnly, Spill, SpilledRows, State
from gradserve_worker.sandbox.loading.files.mapped import map_file, release, released_in_steps

MARK = "gradserve.is"  # in a mapping that stands for something else


def frozen(value: Any) -> Tree:
    """It shares the value's tensors."""
    if isinstance(value, State):
        held = {field.name: frozen(getattr(value, field.name)) for field in fields(value)}
        return {MARK: "state", "name": type(value).__name__, "held": held}
    if isinstance(value, SpilledRows):
        whole = torch.frombuffer(map_file(value.file.stream, read_only=True), dtype=value.dtype).view(-1, value.size)
        return {MARK: "spilled", "held": whole[value.numbers.start : value.numbers.stop]}
    if isinstance(value, Tensor):
        return value if value.is_cpu else {MARK: "on device", "held": value}
    if isinstance(value, set):
        return {MARK: "set", "held": sorted(value)}
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(frozen, value)] if isinstance(value, list) else tuple(map(frozen, value))
    return value


def thawed(tree: Tree, device: torch.device | None = None, spill: Spill | None = None) -> Any:
    """With a `device`, its tensors are copies, each where it was. Without, they stay in the file, and are read-only."""

    def thaw(node: Any) -> Any:
        if isinstance(node, Tensor):
            return node if device is None else _copy(node, torch.device("cpu"))
        if isinstance(node, list | tuple):
            return type(node)(map(thaw, node))
        if not isinstance(node, dict):
            return node
        match node.get(MARK), device:
            case None, _:
                return {key: thaw(item) for key, item in node.items()}
            case "state", _ if node["name"] == ReadOnly.__name__:
                return ReadOnly(**thawed(node["held"]))
            case "state", _:
                return State.named(node["name"])(**thaw(node["held"]))
            case "set", _:
                return set(node["held"])
            case "spilled", torch.device() if spill is not None and len(node["held"]):
                return _spilled(node["held"], device, spill)
            case _:
                return node["held"] if device is None else _copy(node["held"], device)

    return thaw(tree)


def pieces_of(tree: Tree) -> Iterator[bytes | memoryview]:
    return tensors.encode(tree, cut=released_in_steps)


def mapped(stream: BinaryIO) -> Tree:
    return tensors.decode(cast(bytearray, map_file(stream, read_only=True)))


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    copy = tensor.to(device, copy=True)
    release(tensor)
    return copy


def _spilled(saved: Tensor, device: torch.device, spill: Spill) -> SpilledRows:
    rows = spill.rows(len(saved), saved.shape[1], saved.dtype, device)
    for number, row in enumerate(saved):
        rows[number] = row
        release(row)
    return rows
