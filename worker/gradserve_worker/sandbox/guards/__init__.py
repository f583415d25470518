"""Stops what torch would let a job do, only to crash, exhaust the machine, or give wrong numbers."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from gradserve_worker.sandbox.guards.backward_recursion import RecursionGuard
from gradserve_worker.sandbox.guards.freed_storage import StartAgain, StorageGuard
from gradserve_worker.sandbox.guards.misuse import Misuse

T = TypeVar("T")


class Guards:
    """They patch torch for the life of the process."""

    def __init__(self) -> None:
        self._found: list[Misuse] = []
        RecursionGuard(self._found).install()
        self._storage = StorageGuard(self._found)
        self._storage.install()

    def run(self, job: Callable[[], T], *, checks_storage: bool) -> T:
        """Raises `StartAgain` if the job is about to free a storage, unless each operand is checked.

        That, or a misuse, is the job's end, even if its code caught the exception or raised another.
        """
        try:
            with self._storage.checking() if checks_storage else nullcontext():
                return job()
        finally:
            if self._storage.is_needed:
                raise StartAgain
            if self._found:
                first = self._found[0]
                self._found.clear()
                raise first
