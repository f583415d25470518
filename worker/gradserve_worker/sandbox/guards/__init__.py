"""Stops what torch would let a job do, only to crash, exhaust the machine, or give wrong numbers."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from gradserve_worker.sandbox.guards.backward_recursion import RecursionGuard
from gradserve_worker.sandbox.guards.freed_storage import StorageGuard
from gradserve_worker.sandbox.guards.misuse import Misuse

T = TypeVar("T")


class Guards:
    """They patch torch for the life of the process."""

    def __init__(self) -> None:
        self._found: list[Misuse] = []
        RecursionGuard(self._found).install()
        self._storage = StorageGuard(self._found)
        self._storage.install()

    def run(self, job: Callable[[], T], forget: Callable[[], None]) -> T:
        """A job that is about to free a storage is stopped and forgotten, and runs again with each operand checked."""
        self._storage.is_needed = False
        try:
            outcome = self._judged(job)
            if not self._storage.is_needed:
                return outcome
            del outcome
        except BaseException:
            if not self._storage.is_needed:
                raise
        forget()
        gc.collect()
        torch.set_grad_enabled(True)  # it may have been stopped between turning this off and on
        with self._storage.checking():
            return self._judged(job)

    def _judged(self, job: Callable[[], T]) -> T:
        """A misuse is the job's end, even if its code caught the exception, or raised another."""
        try:
            return job()
        finally:
            if self._found:
                first = self._found[0]
                self._found.clear()
                raise first
