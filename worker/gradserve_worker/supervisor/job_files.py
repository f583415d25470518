"""The files of one attempt: the blobs that it may read, its result and its log."""

import os
from contextlib import suppress
from typing import BinaryIO

from gradserve_common.protocol.errors import JobFailure, Refusal
from gradserve_common.protocol.records import TensorInfo
from gradserve_common.protocol.tensorfile import TensorFileError, read_header
from gradserve_common.store import Store
from gradserve_common.store.attempts import Claim
from gradserve_common.store.bucket import BucketDown, discard, log_key, result_key, storage_errors
from gradserve_common.store.database import DatabaseDown
from gradserve_worker.supervisor.link import Garbled
from gradserve_worker.supervisor.tail import Tail

MAX_HEADER_BYTES = 8 * 2**20


class JobFiles:
    """A `with` block holds the draft of the result."""

    def __init__(self, claim: Claim, store: Store) -> None:
        self._claim, self._store = claim, store
        self._names = claim.tenant, claim.job_id, claim.attempt
        self._logged: tuple[int, int] | None = None
        self._saved = False
        self.blobs = [digest for digest in claim.blob_sizes if digest != claim.request]

    def __enter__(self) -> None:
        self._draft = self._store.bucket.draft()
        with storage_errors():
            self.result = os.open(self._draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)

    def __exit__(self, *_: object) -> None:
        os.close(self.result)
        if not self._saved:
            discard(self._draft)

    async def request(self) -> str:
        if self._claim.request not in self._claim.blob_sizes:
            return self._claim.request
        with await self.open(self._claim.request) as file:
            return file.read().decode()

    async def open(self, digest: str) -> BinaryIO:
        if digest not in self._claim.blob_sizes:
            raise Garbled("a request for a blob that is not its job's")
        try:
            return await self._store.blobs.open(self._claim.tenant, digest, self._claim.blob_sizes[digest])
        except FileNotFoundError:
            raise JobFailure(
                "blob_missing",
                f"The blob {digest} is gone from the blob storage, or cut short.",
                "Send the job again, which uploads it anew. If that does not help, check that the service and "
                "the workers have the same GRADSERVE_BLOB_URL.",
                blob=digest,
            ) from None

    def check_room(self) -> None:
        """Raises `BucketFull` if a result is being written to a disk that has no room for it."""
        if os.fstat(self.result).st_size:
            self._store.bucket.check_room()

    async def save_result(self) -> tuple[dict[str, TensorInfo], int]:
        """The arrays in the result, and its size."""
        self._store.bucket.check_room()
        size = os.fstat(self.result).st_size
        try:
            # Read, not mapped: were the sandbox to cut the file short, a mapping would kill this process.
            length = min(size, MAX_HEADER_BYTES, 8 + int.from_bytes(os.pread(self.result, 8, 0), "little"))
            if length == MAX_HEADER_BYTES:
                raise TensorFileError(f"its header has more than {MAX_HEADER_BYTES:,} bytes")
            entries = read_header(os.pread(self.result, length, 0), size).entries
        except TensorFileError as error:
            raise JobFailure(
                "crashed",
                f"The job's result cannot be read: {error}.",
                "Does its code write to descriptors not its own?",
            ) from None
        await self._store.bucket.adopt(result_key(*self._names), self._draft, size)
        self._saved = True
        return {name: TensorInfo(shape=entry.shape, dtype=entry.dtype) for name, entry in entries.items()}, size

    async def withdraw(self) -> None:
        """The attempt has no result that counts. Its log stays only while there is a record that leads to it."""
        if not self._saved and not self._logged:
            return
        with suppress(BucketDown, DatabaseDown):
            await self._store.bucket.delete(result_key(*self._names))
            try:
                await self._store.jobs.read(self._claim.tenant, self._claim.job_id)
            except Refusal:
                await self._store.bucket.delete(log_key(*self._names))

    async def save_log(self, output: Tail) -> None:
        content = output.content()
        if output.received and (written := (id(output), output.received)) != self._logged:
            with suppress(BucketDown):  # no job fails for its log
                await self._store.bucket.put(log_key(*self._names), content)
                self._logged = written
