"""A bucket on this machine's disk. What a job waits for is done here at once, not on obstore's threads."""

# On a small job's path, making a Path costs more than the system call.
# ruff: noqa: PTH104, PTH116, PTH123, ASYNC230

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from obstore.store import LocalStore

from gradserve_common.store.buckets.bucket import PIECE_BYTES, Bucket, discard, storage_errors
from gradserve_common.store.buckets.flushing import Flusher, flush_each
from gradserve_common.store.buckets.stamps import SMALL_BYTES, Stamp, stamp_of


class Folder(Bucket):
    def __init__(self, root: Path, min_free_bytes: int) -> None:
        (root / "drafts").mkdir(parents=True, exist_ok=True)
        super().__init__(LocalStore(root), root / "drafts", min_free_bytes)
        self._root, self._flusher = str(root), Flusher(root)

    async def put(self, key: str, content: bytes) -> None:
        self.check_room(len(content))
        draft = self.draft()
        try:
            with storage_errors(), open(draft, "xb", buffering=0) as file:
                rest = memoryview(content)
                while rest:
                    rest = rest[file.write(rest) :]
            await self.adopt(key, draft, len(content))
        except BaseException:
            discard(draft)
            raise

    async def adopt(self, key: str, draft: str, size: int) -> None:
        path = f"{self._root}/{key}"
        with storage_errors():
            if size > SMALL_BYTES:
                _backdate(draft)
            # A job that was confirmed may name the old file, so the new one must be as safe before it takes its place.
            replaces_blob = key.split("/")[2:3] == ["blobs"] and os.access(path, os.F_OK)
            if replaces_blob:
                await flush_each([draft])
            try:
                os.rename(draft, path)
            except FileNotFoundError:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                os.rename(draft, path)
        if replaces_blob:
            await self.flush([key])

    async def flush(self, keys: Iterable[str]) -> None:
        with storage_errors():
            await self._flusher.flush(f"{self._root}/{key}" for key in keys)

    async def stamp(self, key: str) -> Stamp | None:
        try:
            return stamp_of(f"{self._root}/{key}")
        except OSError:
            return None

    async def open_whole(self, key: str, size: int | None) -> BinaryIO:
        with storage_errors():
            file = _open_to_read(f"{self._root}/{key}")
        if size not in (None, os.fstat(file.fileno()).st_size):
            file.close()
            raise FileNotFoundError(key)
        return file

    async def stream(self, key: str, size: int | None) -> AsyncGenerator[bytes]:
        return _pieces(await self.open_whole(key, size))

    def _errors(self) -> AbstractContextManager[None]:
        return storage_errors()


async def _pieces(file: BinaryIO) -> AsyncGenerator[bytes]:
    with file, storage_errors():
        while piece := await asyncio.to_thread(file.read, PIECE_BYTES):
            yield piece


def _open_to_read(path: str) -> BinaryIO:
    return open(path, "rb", buffering=0)


def _backdate(path: str) -> None:
    """By the least step, so that a write changes the file's stamp even within this tick of the kernel's clock."""
    status = os.stat(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns - 1))
