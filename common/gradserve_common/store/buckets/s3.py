"""A bucket in S3, which machines share. No file is ever held whole in memory unless it is small."""

import asyncio
import io
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeVar

import obstore
import structlog
from obstore.exceptions import BaseError

from gradserve_common.store.buckets.bucket import PIECE_BYTES, Bucket, discard, storage_errors
from gradserve_common.store.buckets.s3_access import S3Down, connect, s3_errors
from gradserve_common.store.buckets.s3_parts import Parts
from gradserve_common.store.buckets.s3_signing import has_own_keys
from gradserve_common.store.buckets.stamps import Stamp

if TYPE_CHECKING:
    from obstore import BytesStream, ObjectMeta

T = TypeVar("T")
log = structlog.get_logger()

PART_BYTES, MAX_PARTS, PARTS_AT_ONCE = 8 * 2**20, 10_000, 4
SILENCE_SECONDS = 10
# The time to send a request counts as silence, so a larger one gets longer.
QUICK_BYTES, UPLOAD_SILENCE_SECONDS = 256 * 2**10, 120
MAX_RETRY_SECONDS = 240  # obstore repeats a request without renewing its signature
ABORT_SECONDS = 5


def part_bytes(size: int) -> int:
    return max(PART_BYTES, -(-size // MAX_PARTS))


class S3(Bucket):
    at_once = 16

    def __init__(self, url: str, spool: Path, min_free_bytes: int, patience: float) -> None:
        """A transfer that is under way outlasts an outage of `patience` seconds. Any other request fails quickly."""
        super().__init__(
            connect(url, silence_seconds=SILENCE_SECONDS, retry_seconds=3, retries=2), spool, min_free_bytes
        )
        self._uploads = connect(
            url, silence_seconds=UPLOAD_SILENCE_SECONDS, retry_seconds=min(patience, MAX_RETRY_SECONDS), retries=1000
        )
        self._parts: Parts | None = None
        self.patience = patience
        self.in_doubt = False  # a transfer has met an outage, and no `check` has passed since

    async def check(self) -> None:
        await super().check()
        self.in_doubt = False

    async def put(self, key: str, content: bytes) -> None:
        store = self._store if len(content) <= QUICK_BYTES else self._uploads
        with s3_errors():
            await obstore.put_async(store, key, content, use_multipart=False)

    async def adopt(self, key: str, draft: str, size: int) -> None:
        with storage_errors(), Path(draft).open("rb") as file:  # noqa: ASYNC230
            if size <= PART_BYTES:
                await self.put(key, await asyncio.to_thread(file.read, size))
            else:
                await self._put_in_parts(key, file, size)
        await asyncio.to_thread(discard, draft)

    async def flush(self, keys: Iterable[str]) -> None:
        """S3 has a file for good once it has answered."""

    async def stamp(self, key: str) -> Stamp | None:
        # Not HEAD, whose answer has no body to say whether it is the file or the bucket that is missing.
        with suppress(FileNotFoundError), s3_errors():
            try:
                first = await obstore.get_async(self._store, key, options={"range": (0, 1)})
            except BaseError as error:
                if not any(sign in str(error) for sign in ("status code: 416", "Range", "NotPartial")):
                    raise
                return _stamp(await obstore.head_async(self._store, key))  # an empty file has no first byte
            stamp = _stamp(first.meta)
            await first.bytes_async()  # or the connection could not be used again
            return stamp
        return None

    async def open_whole(self, key: str, size: int | None) -> BinaryIO:
        return io.BytesIO(b"".join([piece async for piece in await self.stream(key, size)]))

    async def stream(self, key: str, size: int | None) -> AsyncGenerator[bytes]:
        with s3_errors():
            found = await obstore.get_async(self._store, key)
        meta = found.meta
        if size not in (None, meta["size"]):
            raise FileNotFoundError(key)
        return self._pieces(key, meta["size"], found.stream(PIECE_BYTES))

    async def sweep_parts(self, idle_since: datetime) -> None:
        if has_own_keys():
            self._parts = self._parts or await asyncio.to_thread(Parts, self._uploads)
            await self._parts.sweep(idle_since)

    async def patiently(self, step: Callable[[], Awaitable[T]], failed: Callable[[S3Down], None] | None = None) -> T:
        """Repeat a step through an outage, for `patience` seconds from its first failure."""
        deadline, pause = None, 0.1
        while True:
            try:
                return await step()
            except S3Down as error:
                self.in_doubt = True
                if failed is not None:
                    failed(error)
                if deadline is None:
                    log.warning("waiting for the blob storage", cause=str(error))
                    deadline = time.monotonic() + self.patience
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(pause := min(2 * pause, 2))

    def _errors(self) -> AbstractContextManager[None]:
        return s3_errors()

    async def _pieces(self, key: str, size: int, first: "BytesStream") -> AsyncGenerator[bytes]:
        """Takes up a broken download where it stopped."""
        at = 0
        source: BytesStream | None = first

        async def read() -> bytes:
            nonlocal source
            reading, source = source, None
            with s3_errors():
                if reading is None:
                    rest = await obstore.get_async(self._store, key, options={"range": (at, size)})
                    reading = rest.stream(PIECE_BYTES)
                piece = bytes(await anext(reading, b""))
            if not piece:
                raise S3Down(f"S3 ended a file after {at:,} of its {size:,} bytes. Look in its log")
            source = reading
            return piece

        while at < size:
            piece = await self.patiently(read)
            at += len(piece)
            yield piece

    async def _put_in_parts(self, key: str, file: BinaryIO, size: int) -> None:
        wanted = True

        async def pieces() -> AsyncIterator[bytes]:
            for at in range(0, size, PIECE_BYTES):
                if not wanted:
                    raise InterruptedError
                yield await asyncio.to_thread(os.pread, file.fileno(), min(PIECE_BYTES, size - at), at)

        async def upload() -> None:
            with s3_errors():
                await obstore.put_async(
                    self._uploads, key, pieces(), chunk_size=part_bytes(size), max_concurrency=PARTS_AT_ONCE
                )

        uploading = asyncio.create_task(upload())
        try:
            await asyncio.wait([uploading])
        except asyncio.CancelledError:
            # Cancelled, obstore would leave its parts in the bucket. When its source fails, it removes them.
            wanted = False
            with suppress(Exception):
                await asyncio.wait_for(uploading, ABORT_SECONDS)
            raise
        uploading.result()


def _stamp(meta: "ObjectMeta") -> Stamp:
    return Stamp(meta["size"], meta["e_tag"] or "", int(meta["last_modified"].timestamp()) * 10**9)
