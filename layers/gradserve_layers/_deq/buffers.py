"""A cell's buffers. Each evaluation but the one at the fixed point gets copies of them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradserve_layers._torch_internals import buffer_table, version_of

Slot = tuple[nn.Module, str, Tensor]


class Loan(NamedTuple):
    """One buffer, after an evaluation."""

    module: nn.Module
    name: str
    buffer: Tensor
    copy: Tensor
    left: Tensor | None  # what the module held at the end: the copy, unless it has put another in its place

    @property
    def was_written(self) -> bool:
        """Batch norm raises no version of its statistics, but does that of its counter."""
        return self.left is not self.copy or (not self.copy.is_inference() and version_of(self.copy) > 0)


class Buffers:
    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self._slots: list[Slot] = []
        self._copies: dict[int, Tensor] | None = None  # by the buffer's id, so that tied buffers stay tied
        self.latest: list[Loan] = []
        self.add(modules)

    def add(self, modules: Iterable[nn.Module]) -> None:
        """During an evaluation, too."""
        slots = [
            (module, name, buffer)
            for module in modules
            for name, buffer in buffer_table(module).items()
            if _is_plain(buffer)
        ]
        self._slots += slots
        self._lend(slots)

    @contextmanager
    def copied(self) -> Iterator[None]:
        """New copies each time, since a graph or a cache may keep them."""
        copies: dict[int, Tensor] = {}
        self._copies = copies
        self._lend(self._slots)
        try:
            yield
        finally:
            self._copies = None
            self.latest = [
                Loan(module, name, buffer, copies[id(buffer)], buffer_table(module)[name])
                for module, name, buffer in self._slots
            ]
            for module, name, buffer in self._slots:
                buffer_table(module)[name] = buffer

    def would_change(self) -> bool:
        """Going by the latest evaluation."""
        return any(loan.was_written or not torch.equal(loan.buffer, loan.copy) for loan in self.latest)

    def _lend(self, slots: Iterable[Slot]) -> None:
        if self._copies is None:
            return
        for module, name, buffer in slots:
            if id(buffer) not in self._copies:
                self._copies[id(buffer)] = buffer.clone()
            buffer_table(module)[name] = self._copies[id(buffer)]


def writers(loans: Iterable[Loan]) -> set[nn.Module]:
    return {loan.module for loan in loans if loan.was_written}


def keep_what_was_written_once(first: list[Loan], second: list[Loan]) -> bool:
    """A part that runs only in the first evaluation, as that of a cached injection does, has no later turn."""
    once = writers(first) - writers(second)
    for module, name, buffer, copy, left in first:
        if module in once:
            buffer_table(module)[name] = buffer.copy_(copy) if left is copy and not copy.requires_grad else left
    return bool(once)


def _is_plain(buffer: Tensor | None) -> bool:
    if buffer is None or nn.parameter.is_lazy(buffer):
        return False
    return buffer.layout == torch.strided and not buffer.requires_grad
