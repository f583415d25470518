"""The blobs that an attempt may read. A sandbox maps them, so they must stay sound until it is done."""

import time
from contextlib import suppress
from typing import BinaryIO

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.store import Store
from gradserve_common.store.buckets.bucket import blob_key
from gradserve_common.store.buckets.stamps import Stamp, stamp_of
from gradserve_common.store.errors import BucketDown, BucketFull, DatabaseDown
from gradserve_common.store.queue.attempts import Claim
from gradserve_worker.supervisor.sandboxes.link import Garbled
from gradserve_worker.supervisor.storage.transfers import Transfers


class JobBlobs:
    def __init__(self, claim: Claim, store: Store, transfers: Transfers | None) -> None:
        self._claim, self._store, self._transfers = claim, store, transfers
        self.digests = [digest for digest in claim.blob_sizes if digest != claim.request]
        self._opened: dict[str, tuple[Stamp, float]] = {}
        self._lost: str | None = None

    async def request(self) -> str:
        text = self._claim.request
        if text in self._claim.blob_sizes:
            with await self.open(text) as file:
                text = file.read().decode()
        if self._transfers:
            self.digests = self._transfers.expect(text)
        return text

    async def open(self, digest: str) -> BinaryIO:
        if digest not in self._claim.blob_sizes:
            raise Garbled("a request for a blob that is not its job's")
        try:
            file = await (self._transfers.fetch(digest) if self._transfers else self._open_stored(digest))
        except BucketFull as full:
            hint = "Give the workers more disk, then send the job again."
            raise JobFailure("storage_full", f"There is no room for the job's files: {full}.", hint) from None
        except FileNotFoundError:
            raise self._note_lost(digest) from None
        if digest not in self._opened:
            self._opened[digest] = stamp_of(file.fileno()), time.monotonic()
        return file

    async def _open_stored(self, digest: str) -> BinaryIO:
        return await self._store.blobs.open(self._claim.tenant, digest, self._claim.blob_sizes[digest])

    def _note_lost(self, digest: str) -> JobFailure:
        self._lost = digest
        return JobFailure(
            "blob_missing",
            f"The blob {digest} is gone from the blob storage, cut short or damaged.",
            "Send the job again, which uploads it anew. If that does not help, check that the service and "
            "the workers have the same GRADSERVE_BLOB_URL.",
            blob=digest,
        )

    async def check_unchanged(self) -> None:
        """Raises if what the job has made, an answer or an error, may come from damage."""
        for digest, (stamp, since) in self._opened.items():
            if await self._has_changed(digest, stamp, since):
                message = f"The file of the blob {digest} changed on the worker's disk while the job used it."
                hint = "Find what writes to the blob storage or to the worker's cache. Then send the job again."
                raise JobFailure("internal", message, hint, blob=digest)

    async def find_other_losses(self) -> None:
        """Damage seldom comes alone, and one more upload should mend it all."""
        if self._lost is not None:
            with suppress(BucketDown, DatabaseDown):
                await self._store.bucket.each(self._is_sound, self._claim.blob_sizes.keys() - {self._lost})

    async def _has_changed(self, digest: str, stamp: Stamp, since: float) -> bool:
        if cache := self._store.blobs.cache:
            return await cache.was_damaged(self._claim.tenant, digest, stamp.size, since)
        now = await self._store.bucket.stamp(blob_key(self._claim.tenant, digest))
        if now == stamp:
            return False
        if not await self._is_sound(digest):
            raise self._note_lost(digest)
        return now is None or now.version != stamp.version  # chmod or a backup's hard link changes only the ctime

    async def _is_sound(self, digest: str) -> bool:
        """One that is not is forgotten."""
        try:
            with await self._open_stored(digest):
                return True
        except FileNotFoundError:
            return False
