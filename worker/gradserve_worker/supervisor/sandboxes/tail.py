"""Keeps the end of what comes through a pipe, so that its writer never blocks."""

import asyncio
import os
from contextlib import suppress

PIPE_BYTES = 2**16


class Tail:
    def __init__(self, pipe: int, limit: int) -> None:
        self._pipe, self._limit = pipe, limit
        self._kept = bytearray()
        self.received = 0
        os.set_blocking(pipe, False)
        asyncio.get_running_loop().add_reader(pipe, self._read)

    def content(self) -> bytes:
        self._read()
        return bytes(self._kept)

    def clear(self) -> None:
        self._read()
        self._kept.clear()
        self.received = 0

    def close(self) -> None:
        if self._pipe >= 0:
            asyncio.get_running_loop().remove_reader(self._pipe)
            os.close(self._pipe)
            self._pipe = -1

    def _read(self) -> None:
        if self._pipe < 0:
            return
        with suppress(BlockingIOError):
            piece = os.read(self._pipe, PIPE_BYTES)
            if not piece:
                self.close()
            self.received += len(piece)
            self._kept += piece
            del self._kept[: -self._limit]
