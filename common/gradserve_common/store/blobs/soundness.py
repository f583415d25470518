"""Whether a blob's file still has its digest. A large one is hashed again only when its stamp has changed."""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO
from weakref import WeakValueDictionary

from gradserve_common.store.buckets.bucket import Bucket, blob_key, storage_errors
from gradserve_common.store.buckets.folder import Folder
from gradserve_common.store.buckets.stamps import SMALL_BYTES, Corrupt, Stamp, Stamps, has_digest, stamp_of
from gradserve_common.store.database import Database
from gradserve_common.store.errors import DatabaseDown

# The service has hashed what it stores. For a while, a receipt in Redis saves the worker from doing so again.
RECEIPT_FROM_BYTES, RECEIPT_SECONDS = 2**20, 300


class Soundness:
    def __init__(self, database: Database, bucket: Bucket) -> None:
        self._database, self._bucket = database, bucket
        self._is_local = isinstance(bucket, Folder)
        self._sound = Stamps()
        self._turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def open(self, tenant: str, digest: str, size: int | None, *, afresh: bool = False) -> BinaryIO:
        """From a folder. Raises `FileNotFoundError` unless the file is there, and sound."""
        key = blob_key(tenant, digest)
        file = await self._bucket.open_whole(key, size)
        try:
            stamp = stamp_of(file.fileno())
            if stamp.size <= SMALL_BYTES or afresh or not await self._is_known(key, stamp):
                with storage_errors():
                    if not await has_digest(file, stamp.size, digest):
                        self._sound.discard(key)
                        raise Corrupt(key)
                if stamp.size > SMALL_BYTES:
                    self._sound.add(key, stamp)
        except BaseException:
            file.close()
            raise
        return file

    async def holds(self, tenant: str, digest: str, size: int | None, *, afresh: bool = False) -> bool:
        try:
            if not self._is_local:
                return await self._holds_in_s3(blob_key(tenant, digest), digest, size)
            with await self.open(tenant, digest, size, afresh=afresh):
                return True
        except FileNotFoundError:
            return False

    async def store_unless_sound(
        self, tenant: str, digest: str, size: int, store: Callable[[], Awaitable[None]]
    ) -> None:
        """For a blob that has just arrived. Writing to S3 costs no more than reading from it."""
        if not self._is_local:
            await store()
            await self._vouch_for(tenant, digest, size)
            return
        # In turn, or a second copy would replace the first under a job, which would then have to run again.
        async with self._turns.setdefault((tenant, digest), asyncio.Lock()):
            if not await self.holds(tenant, digest, size, afresh=True):
                await store()
                await self._vouch_for(tenant, digest, size)

    async def _vouch_for(self, tenant: str, digest: str, size: int) -> None:
        """This process has just hashed and stored it."""
        key = blob_key(tenant, digest)
        if size >= RECEIPT_FROM_BYTES and (stamp := await self._bucket.stamp(key)):
            self._sound.add(key, stamp)
            if self._is_local:
                with suppress(DatabaseDown):
                    await self._database.run("receipt_write", key, _receipt(stamp), RECEIPT_SECONDS)

    async def _is_known(self, key: str, stamp: Stamp) -> bool:
        if self._sound.has(key, stamp):
            return True
        with suppress(DatabaseDown):
            if stamp.size >= RECEIPT_FROM_BYTES and await self._database.run("receipt_read", key) == _receipt(stamp):
                self._sound.add(key, stamp)
                return True
        return False

    async def _holds_in_s3(self, key: str, digest: str, size: int | None) -> bool:
        stamp = await self._bucket.stamp(key)
        if stamp is None or size not in (None, stamp.size):
            return False
        if not self._sound.has(key, stamp):
            whole = hashlib.sha256()
            async with aclosing(await self._bucket.stream(key, size)) as pieces:
                async for piece in pieces:
                    await asyncio.to_thread(whole.update, piece)
            if f"sha256:{whole.hexdigest()}" != digest:
                return False
            if stamp.size > SMALL_BYTES:
                self._sound.add(key, stamp)
        return True


def _receipt(stamp: Stamp) -> str:
    return f"{_boot_id()} {stamp.size} {stamp.version} {stamp.changed_ns}"


@cache
def _boot_id() -> str:
    """A power cut can keep a file's stamp and lose its content, so no receipt outlasts the kernel that it came from."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return os.urandom(16).hex()
