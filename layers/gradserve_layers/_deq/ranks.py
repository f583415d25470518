"""Processes that meet in a collective inside the cell. If one evaluated it once more than another, both would hang."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradserve_layers._torch_internals import DispatchMode, group_named


class Ranks:
    """Until a collective has been seen, this process is alone, and agreeing costs nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._groups: dict[str, dist.ProcessGroup] = {}

    @property
    def are_several(self) -> bool:
        return bool(self._groups)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not (dist.is_available() and dist.is_initialized()):
            yield
            return
        with _Collectives(self._groups):
            yield

    def largest(self, figures: Sequence[float]) -> Sequence[float]:
        """Each figure's largest on any rank. NaN counts as infinite."""
        if not self._groups:
            return figures
        shared = torch.tensor(figures, dtype=torch.float64, device=self._device)
        return self._reduced(shared.masked_fill(shared.isnan(), torch.inf), dist.ReduceOp.MAX).tolist()

    def any(self, holds: bool) -> bool:
        return self.largest([holds])[0] > 0

    def total(self, local: Tensor) -> Tensor:
        return self._reduced(local.contiguous(), dist.ReduceOp.SUM) if self._groups else local

    def _reduced(self, tensor: Tensor, operation: Any) -> Tensor:
        for group in self._groups.values():
            dist.all_reduce(tensor, operation, group)
        return tensor


class _Collectives(DispatchMode):
    def __init__(self, groups: "dict[str, dist.ProcessGroup]") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._groups = groups

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A subclass, such as DTensor, first turns it into plain operators, which come back here.
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented
        if "c10d" in operator.namespace and (group := _group_among(args)) is not None and group.size() > 1:
            self._groups.setdefault(group.group_name, group)
        return operator(*args, **(kwargs or {}))


def _group_among(arguments: Sequence[Any]) -> "dist.ProcessGroup | None":
    """A collective takes its group before any other object. A functional one takes it last, or its name."""
    for argument in arguments:
        if isinstance(argument, torch.ScriptObject):
            return dist.ProcessGroup.unbox(argument)
    last = arguments[-1]
    if isinstance(last, dist.ProcessGroup):
        return last
    return group_named(last) if isinstance(last, str) else None
