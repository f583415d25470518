"""The client that `local()` returns."""

import weakref
from collections.abc import Callable

from gradserve._client import Client


class LocalClient(Client):
    """A client that owns its service."""

    def __init__(self, url: str, api_key: str | None, pid: int, stop: Callable[[], None]) -> None:
        super().__init__(url, api_key)
        self.pid = pid
        self._stop = weakref.finalize(self, stop)

    def close(self) -> None:
        super().close()
        self._api.retry_for = 0  # this service will not come back
        self._api.if_unreachable = "This client was closed, which stopped its service. Call `gradserve.local()` again."
        self._stop()
