"""How long work is kept across runs, and shared among processes. Here it is neither: a job's host has subclasses.

What they hold is made of tensors, plain values, containers and `State`s.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor

from gradserve_curvature._tensors.state import State

T = TypeVar("T")


@dataclass(eq=False)
class ReadOnly(State):
    """A part of some work that is only read when it is recalled, so it need not fit in memory."""

    value: Any


class Journal:
    """Keeps what is done, so that a later run of the same call can go on from there."""

    seconds_between_saves = math.inf
    is_resumed = False

    def recall(self, name: str) -> Any:
        """What an earlier run offered under this name, or None. The caller may change it."""

    def offer(self, name: str, state: Callable[[], object]) -> None:
        """The work in hand could go on from `state()`, which may be saved now. None says that it could not."""

    def keep(self) -> None:
        """The work stops short, though it could go on from the last offer. Nothing later is saved."""

    def noted(self, name: str) -> Any:
        """What this run or an earlier one noted, or None. It must not be changed."""

    def note(self, name: str, value: object) -> None:
        """The work in hand is done, and every later save has this of it."""

    def once(self, name: str, compute: Callable[[], T]) -> T:
        value: T | None = self.noted(name)
        if value is None:
            value = compute()
            self.note(name, value)
        return value


NO_JOURNAL = Journal()


class Gathering(Protocol):
    """What a pass over the data adds each batch to."""

    def value(self) -> Any:
        """Of the batches so far."""

    def merge(self, later: Any, /) -> None:
        """Take in the value of the batches that follow these. It is only read."""


class Group(Protocol):
    """Processes that run side by side. Each makes the same calls, and the first leads."""

    @property
    def is_leader(self) -> bool: ...

    @property
    def has_batches(self) -> bool:
        """With fewer batches than processes, the others have a stand-in that must not count."""

    def broadcast(self, tensor: Tensor, /) -> None:
        """Overwrite it with the leader's."""

    def add_up(self, tensor: Tensor, /) -> None:
        """Overwrite the leader's with the sum of all."""

    def agreed(self, compute: Callable[[], T], /) -> T:
        """The leader computes it, and all get it."""


class Division:
    """Makes a whole of passes over a data set, of which this process may have only a share."""

    group: Group | None = None
    layout = "in one"  # tells this way of sharing the batches from any other

    def __init__(self, journal: Journal = NO_JOURNAL) -> None:
        self.journal = journal

    def total(
        self,
        name: str,
        gathering: Gathering,
        add: Callable[[], None],
        finish: Callable[[], T],
        *,
        is_last: bool = False,
    ) -> T:
        """`add` puts this process's batches in `gathering`, and `finish` is called once that has everyone's.

        If it `is_last`, a process that does not give the answer ends here.
        """

        def compute() -> T:
            add()
            return finish()

        return self.journal.once(name, compute)

    def of_share(self, name: str) -> str:
        """A name in the journal for work on this process's batches alone."""
        return name
