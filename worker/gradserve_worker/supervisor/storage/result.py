"""An attempt's result: a draft that its sandbox writes, and that is stored once it has been checked."""

import os
from contextlib import suppress
from functools import partial

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.plots import PLOT_KEY, read_plot
from gradserve_common.protocol.records import TensorInfo
from gradserve_common.protocol.tensorfile import MAX_RESULT_HEADER_BYTES, TensorFileError, read_header
from gradserve_common.store import Store
from gradserve_common.store.blobs.results import result_digest
from gradserve_common.store.buckets.bucket import discard, result_key, storage_errors
from gradserve_common.store.errors import BucketDown, BucketFull
from gradserve_common.store.queue.attempts import Claim
from gradserve_worker.supervisor.storage.transfers import Transfers


class JobResult:
    """A `with` block holds a new draft, for one run."""

    def __init__(self, claim: Claim, store: Store, transfers: Transfers | None) -> None:
        self._store, self._transfers = store, transfers
        self._key = result_key(claim.tenant, claim.job_id, claim.attempt)
        self._saved = False

    def __enter__(self) -> None:
        self._draft = self._store.bucket.draft()
        with storage_errors():
            self.descriptor = os.open(self._draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)
        if self._transfers:
            self._transfers.drop_ahead()
        if not self._saved:
            discard(self._draft)

    async def check_room(self) -> None:
        """Raises `BucketFull` if a result is being written to a disk that has no room for it."""
        if not os.fstat(self.descriptor).st_size:
            return
        try:
            self._store.bucket.check_room()
        except BucketFull:
            if self._store.blobs.cache is None:
                raise
            await self._store.blobs.cache.tidy()
            self._store.bucket.check_room()

    async def save(self) -> tuple[dict[str, TensorInfo], int, str, bool]:
        """The arrays in the result, its size, its digest, and whether it has a plot that can be drawn."""
        await self.check_room()
        size = os.fstat(self.descriptor).st_size
        try:
            # Read, not mapped: were the sandbox to cut the file short, a mapping would kill this process.
            length = min(size, MAX_RESULT_HEADER_BYTES, 8 + int.from_bytes(os.pread(self.descriptor, 8, 0), "little"))
            if length == MAX_RESULT_HEADER_BYTES:
                raise TensorFileError(f"its header has more than {MAX_RESULT_HEADER_BYTES:,} bytes")
            entries, metadata = read_header(os.pread(self.descriptor, length, 0), size)
        except TensorFileError as error:
            raise JobFailure(
                "crashed",
                f"The job's result cannot be read: {error}.",
                "Does its code write to descriptors not its own?",
            ) from None
        digest = await result_digest(self.descriptor, size)
        adopt = partial(self._store.bucket.adopt, self._key, self._draft, size)
        await (self._transfers.wait_for("saving the job's result", adopt) if self._transfers else adopt())
        self._saved = True
        arrays = {name: TensorInfo(shape=entry.shape, dtype=entry.dtype) for name, entry in entries.items()}
        return arrays, size, digest, read_plot(metadata.get(PLOT_KEY)) is not None

    async def withdraw(self) -> None:
        """The attempt does not count."""
        if self._saved:
            with suppress(BucketDown):
                await self._store.bucket.delete(self._key)
