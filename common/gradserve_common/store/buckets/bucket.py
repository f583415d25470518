"""What every bucket does, and how its files are named."""

import asyncio
import errno
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, TypeVar

import obstore
from obstore.exceptions import BaseError
from obstore.store import ObjectStore

from gradserve_common.store.buckets.drafts import Drafts
from gradserve_common.store.buckets.stamps import Stamp
from gradserve_common.store.errors import BucketDown, BucketFull

T = TypeVar("T")

LAYOUT = "v1"  # the version of the names below, and the first part of each
PIECE_BYTES = 2**20


def file_key(tenant: str, kind: str, name: str) -> str:
    return f"{LAYOUT}/{tenant}/{kind}/{name}"


def blob_key(tenant: str, digest: str) -> str:
    return file_key(tenant, "blobs", digest.removeprefix("sha256:"))


def result_key(tenant: str, job_id: str, attempt: int) -> str:
    """Each attempt writes its own file, so that a stale one cannot replace the answer."""
    return file_key(tenant, "results", f"{job_id}.{attempt}")


def state_key(tenant: str, name: str) -> str:
    return file_key(tenant, "states", name)


def log_key(tenant: str, job_id: str, attempt: int) -> str:
    return file_key(tenant, "logs", f"{job_id}.{attempt}")


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (BaseError, OSError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
        raise (BucketFull if full else BucketDown)(str(error).partition("\n")[0]) from error


class Bucket(ABC):
    """Files by key. Each appears whole or not at all; a missing one raises `FileNotFoundError`."""

    at_once = 1

    def __init__(self, store: ObjectStore, spool: Path, min_free_bytes: int) -> None:
        self._store, self._spool, self._min_free_bytes = store, str(spool), min_free_bytes
        self.drafts = Drafts(spool)

    def draft(self) -> str:
        """The name for a file that is still being written, to be given to `adopt`."""
        with storage_errors():
            return self.drafts.new()

    def check_room(self, wanted_bytes: int = 0) -> None:
        """Stop short of a full disk, on which Redis could not even delete a job."""
        try:
            disk = os.statvfs(self._spool)
        except FileNotFoundError:  # someone has tidied it away, and the next draft makes it again
            return
        free = disk.f_bavail * disk.f_frsize
        if free - wanted_bytes < self._min_free_bytes:
            raise BucketFull(
                f"{free:,} bytes are free, and {self._min_free_bytes:,} must stay so (GRADSERVE_MIN_FREE_BYTES)"
            )

    async def check(self) -> None:
        """Write, read back and delete a small file. Raises `BucketDown`, with the cause."""
        content = os.urandom(16)
        key = file_key("_check", "logs", content.hex())  # no tenant's name; if it is left, it is swept as a stray
        await self.size(key)  # first, since some servers make a missing bucket when they are written to
        try:
            await self.put(key, content)
            with await self.open_whole(key, len(content)) as file:
                same = file.read() == content
        except FileNotFoundError:
            same = False
        await self.delete(key)
        if not same:
            raise BucketDown("A file that was just written did not read back the same")

    async def each(self, step: Callable[[T], Awaitable[object]], items: Iterable[T]) -> None:
        """Take a step for each item, as many at once as suits this bucket. The first failure stops the rest."""
        waiting = iter(items)

        async def take_steps() -> None:
            for item in waiting:
                await step(item)

        if self.at_once == 1:
            return await take_steps()
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self.at_once):
                    group.create_task(take_steps())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    @abstractmethod
    async def put(self, key: str, content: bytes) -> None: ...

    @abstractmethod
    async def adopt(self, key: str, draft: str, size: int) -> None:
        """Store a draft. It is gone afterwards, unless this fails."""

    @abstractmethod
    async def flush(self, keys: Iterable[str]) -> None:
        """Return once those of these files that exist would outlast a power cut."""

    @abstractmethod
    async def stamp(self, key: str) -> Stamp | None: ...

    async def size(self, key: str) -> int | None:
        stamp = await self.stamp(key)
        return None if stamp is None else stamp.size

    @abstractmethod
    async def open_whole(self, key: str, size: int | None) -> BinaryIO:
        """A file of another size counts as missing. From S3 it is held in memory."""

    @abstractmethod
    async def stream(self, key: str, size: int | None) -> AsyncGenerator[bytes]:
        """As `open_whole`, piece by piece."""

    async def stored_before(self, time: datetime) -> AsyncIterator[tuple[str, str, str]]:
        """The tenant, kind and name of each such file."""
        with suppress(FileNotFoundError), self._errors():
            async for page in obstore.list(self._store, LAYOUT, chunk_size=200):
                for file in page:
                    match file["path"].split("/"):
                        case _, tenant, "blobs" | "results" | "logs" | "states" as kind, name:
                            if file["last_modified"] < time:
                                yield tenant, kind, name

    async def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._errors():
            await obstore.delete_async(self._store, key)

    @abstractmethod
    def _errors(self) -> AbstractContextManager[None]:
        """Turns obstore's errors into ours."""


def discard(draft: str) -> None:
    with suppress(FileNotFoundError):
        Path(draft).unlink()
