"""A change to the whole process that several passes may want at once, nested or on threads of their own."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager


class Shared:
    """The first to enter makes the change, and the last to leave undoes it."""

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self._change, self._lock, self._users = change, threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._made = self._change()
                self._made.__enter__()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._made.__exit__(None, None, None)
