"""Each tenant's files, by the digest of their content. Redis knows which exist, and when each was last used."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.records import Retention
from gradserve_common.store.blobs.room import Room, redis_full
from gradserve_common.store.blobs.soundness import Soundness
from gradserve_common.store.buckets.bucket import Bucket, blob_key, discard, storage_errors
from gradserve_common.store.buckets.cache import Cache
from gradserve_common.store.database import Database

BUFFER_BYTES = 2**20
Verdict = tuple[str, Any]  # a script's word, and what goes with it


class Incoming:
    """A blob while it arrives: hashed on the way, and in memory only while it is small."""

    def __init__(self, bucket: Bucket) -> None:
        self.size = 0
        self.buffer = bytearray()
        self.draft: str | None = None
        self._bucket = bucket
        self._drafted = hashlib.sha256()

    @cached_property
    def digest(self) -> str:
        """Ask only once all of it has arrived."""
        whole = self._drafted.copy()
        whole.update(self.buffer)
        return "sha256:" + whole.hexdigest()

    async def write(self, piece: bytes | memoryview) -> None:
        self.size += len(piece)
        self.buffer += piece
        if len(self.buffer) >= BUFFER_BYTES:
            await self.spill()

    async def spill(self) -> None:
        """Move what is in memory to the disk."""
        self._bucket.check_room(len(self.buffer))
        self.draft = self.draft or self._bucket.draft()
        await asyncio.to_thread(self._append, self.draft)

    def discard(self) -> None:
        if self.draft is not None:
            discard(self.draft)

    def _append(self, draft: str) -> None:
        with storage_errors(), Path(draft).open("ab") as file:
            file.write(self.buffer)
        self._drafted.update(self.buffer)
        self.buffer = bytearray()


class Blobs:
    def __init__(self, database: Database, bucket: Bucket, room: Room, cache: Cache | None = None) -> None:
        self._database, self._bucket, self.room, self.cache = database, bucket, room, cache
        self._soundness = Soundness(database, bucket)

    async def check_room(self, tenant: str, size: int) -> None:
        """Refuse before a blob of this size is sent."""
        await self.room.require(tenant, size)
        self._bucket.check_room(size)

    async def add(self, tenant: str, blob: Incoming, retention: Retention = "keep") -> None:
        started = time.monotonic()
        await self.write(tenant, blob)

        def note() -> Awaitable[Verdict]:
            age = time.monotonic() - started
            return self._database.run("blob_add", tenant, blob.digest, blob.size, age, self.room.quota, retention)

        await self.admit(note, tenant, [blob.digest])

    async def admit(self, script: Callable[[], Awaitable[Verdict]], tenant: str, written: Iterable[str]) -> Verdict:
        """Run a script that makes blobs of the files just written, making room if it asks. Raises if it objects."""
        try:
            while (answer := await script())[0] == "over_quota":
                await self.room.require(tenant, answer[1])
            if answer[0] == "redis_full":
                raise redis_full(*answer[1])
        except Refusal:
            for digest in written:
                await self.delete_unless_known(tenant, digest)
            raise
        if answer[0] == "swept":
            raise Refusal("unavailable", "An old copy of this blob was being removed as it arrived. Send it again.")
        return answer

    async def delete(self, tenant: str, digest: str) -> None:
        verdict, job_id = await self._database.run("blob_delete", tenant, digest)
        if verdict == "not_found":
            raise Refusal("not_found", f"There is no blob {digest}.")
        if verdict == "in_use":
            raise Refusal("conflict", f"Job {job_id} needs this blob. Cancel it, or wait for it to end.", job=job_id)
        await self.room.delete_claimed(tenant, digest)

    async def delete_unless_known(self, tenant: str, digest: str) -> None:
        if await self._database.run("sweep_stray", tenant, digest):
            await self.room.delete_claimed(tenant, digest)

    async def write(self, tenant: str, blob: Incoming) -> None:
        """Store the file alone. Accepting a job that names it makes it known."""
        await self._soundness.store_unless_sound(tenant, blob.digest, blob.size, partial(self._store, tenant, blob))

    async def _store(self, tenant: str, blob: Incoming) -> None:
        key = blob_key(tenant, blob.digest)
        if blob.draft is None:
            await self._bucket.put(key, bytes(blob.buffer))
        else:
            await blob.spill()
            await self._bucket.adopt(key, blob.draft, blob.size)

    async def write_all(self, tenant: str, blobs: Iterable[Incoming]) -> None:
        await self._bucket.each(partial(self.write, tenant), {blob.digest: blob for blob in blobs}.values())

    async def expire(self, tenant: str, digests: Iterable[str], keep_seconds: float, grace_seconds: float) -> None:
        await self._database.run("blob_expire", tenant, keep_seconds, grace_seconds, *digests)

    async def renew(self, tenant: str, digest: str, retention: Retention = "keep") -> int | None:
        """The blob's size if it is there, and sound."""
        size = await self._database.run("blob_renew", tenant, digest, retention)
        if size is None:
            return None
        if not await self._soundness.holds(tenant, digest, int(size)):
            await self._database.run("blob_drop", tenant, digest)
            return None
        return int(size)

    async def drop_damaged(self, tenant: str, digests: Iterable[str]) -> None:
        """Forget those that a folder has lost, so that they are uploaded again. In S3 only a download would tell."""
        if self.cache is not None:
            return
        for digest in digests:
            if not await self._soundness.holds(tenant, digest, None):
                await self._database.run("blob_drop", tenant, digest)
            await asyncio.sleep(0)  # a job may name thousands

    async def open(self, tenant: str, digest: str, size: int) -> BinaryIO:
        """Raises `FileNotFoundError` unless the blob is there, and sound."""
        try:
            if self.cache is not None:
                return await self.cache.open(tenant, digest, size)
            return await self._soundness.open(tenant, digest, size)
        except FileNotFoundError:
            await self._database.run("blob_drop", tenant, digest)
            raise
