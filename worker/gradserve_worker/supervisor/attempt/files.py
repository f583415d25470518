"""The files of one attempt: the blobs that it may read, its result and its log."""

import asyncio
import os
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from gradserve_common.protocol.errors import JobFailure, Refusal
from gradserve_common.protocol.plots import PLOT_KEY, read_plot
from gradserve_common.protocol.records import TensorInfo
from gradserve_common.protocol.tensorfile import MAX_RESULT_HEADER_BYTES, TensorFileError, read_header
from gradserve_common.store import Store
from gradserve_common.store.blobs.results import result_digest
from gradserve_common.store.buckets.bucket import BucketDown, BucketFull, discard, log_key, result_key, storage_errors
from gradserve_common.store.buckets.s3 import S3
from gradserve_common.store.database import DatabaseDown
from gradserve_common.store.queue.attempts import Claim
from gradserve_worker.supervisor.sandboxes.link import Garbled
from gradserve_worker.supervisor.sandboxes.tail import Tail
from gradserve_worker.supervisor.storage.opened_blobs import OpenedBlobs
from gradserve_worker.supervisor.storage.transfers import Transfers


class JobFiles:
    """A `with` block holds the draft of the result."""

    def __init__(self, claim: Claim, store: Store) -> None:
        self._claim, self._store = claim, store
        self._names = claim.tenant, claim.job_id, claim.attempt
        self._logged: tuple[int, int] | None = None
        self._logging: asyncio.Task[None] | None = None
        self._saved = False
        self.opened = OpenedBlobs(claim, store)
        self.transfers = Transfers(claim, store.bucket, store.blobs) if isinstance(store.bucket, S3) else None
        self.blobs = [digest for digest in claim.blob_sizes if digest != claim.request]

    def __enter__(self) -> None:
        self._draft = self._store.bucket.draft()
        with storage_errors():
            self.result = os.open(self._draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)

    def __exit__(self, *_: object) -> None:
        os.close(self.result)
        if self.transfers:
            self.transfers.drop_ahead()
        if not self._saved:
            discard(self._draft)

    async def request(self) -> str:
        text = self._claim.request
        if text in self._claim.blob_sizes:
            with await self.open(text) as file:
                text = file.read().decode()
        if self.transfers:
            self.blobs = self.transfers.expect(text)
        return text

    async def open(self, digest: str) -> BinaryIO:
        if digest not in self._claim.blob_sizes:
            raise Garbled("a request for a blob that is not its job's")
        try:
            if self.transfers:
                return self.opened.note(digest, await self.transfers.fetch(digest))
            file = await self._store.blobs.open(self._claim.tenant, digest, self._claim.blob_sizes[digest])
            return self.opened.note(digest, file)
        except BucketFull as full:
            hint = "Give the workers more disk, then send the job again."
            raise JobFailure("storage_full", f"There is no room for the job's files: {full}.", hint) from None
        except FileNotFoundError:
            raise self.opened.lost(digest) from None

    async def check_room(self) -> None:
        """Raises `BucketFull` if a result is being written to a disk that has no room for it."""
        if not os.fstat(self.result).st_size:
            return
        try:
            self._store.bucket.check_room()
        except BucketFull:
            if self._store.blobs.cache is None:
                raise
            await self._store.blobs.cache.tidy()
            self._store.bucket.check_room()

    async def save_result(self) -> tuple[dict[str, TensorInfo], int, str, bool]:
        """The arrays in the result, its size, its digest, and whether it has a plot that can be drawn."""
        await self.check_room()
        size = os.fstat(self.result).st_size
        try:
            # Read, not mapped: were the sandbox to cut the file short, a mapping would kill this process.
            length = min(size, MAX_RESULT_HEADER_BYTES, 8 + int.from_bytes(os.pread(self.result, 8, 0), "little"))
            if length == MAX_RESULT_HEADER_BYTES:
                raise TensorFileError(f"its header has more than {MAX_RESULT_HEADER_BYTES:,} bytes")
            entries, metadata = read_header(os.pread(self.result, length, 0), size)
        except TensorFileError as error:
            raise JobFailure(
                "crashed",
                f"The job's result cannot be read: {error}.",
                "Does its code write to descriptors not its own?",
            ) from None
        digest = await result_digest(self.result, size)
        adopt = partial(self._store.bucket.adopt, result_key(*self._names), self._draft, size)
        await (self.transfers.wait_for("saving the job's result", adopt) if self.transfers else adopt())
        self._saved = True
        arrays = {name: TensorInfo(shape=entry.shape, dtype=entry.dtype) for name, entry in entries.items()}
        return arrays, size, digest, read_plot(metadata.get(PLOT_KEY)) is not None

    async def withdraw(self) -> None:
        """The attempt has no result that counts. Its log stays only while there is a record that leads to it."""
        if self._logging is not None:
            await self._logging
        if not self._saved and not self._logged:
            return
        with suppress(BucketDown, DatabaseDown):
            await self._store.bucket.delete(result_key(*self._names))
            try:
                await self._store.jobs.read(self._claim.tenant, self._claim.job_id)
            except Refusal:
                await self._store.bucket.delete(log_key(*self._names))

    def save_log_meanwhile(self, output: Tail) -> None:
        if self._logging is None or self._logging.done():
            self._logging = asyncio.create_task(self._write_log(output))

    async def save_log(self, output: Tail) -> None:
        while self._logging is not None and not self._logging.done():  # or it could land after this one
            await self._logging
        await self._write_log(output)

    async def _write_log(self, output: Tail) -> None:
        content = output.content()
        if output.received and (written := (id(output), output.received)) != self._logged:
            with suppress(BucketDown):  # no job fails for its log
                await self._store.bucket.put(log_key(*self._names), content)
                self._logged = written
