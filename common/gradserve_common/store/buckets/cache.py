"""A worker's copies of files from S3. Each tenant has its own, and none is used before its digest is checked."""

import asyncio
import hashlib
import time
from contextlib import ExitStack, aclosing, suppress
from pathlib import Path
from typing import BinaryIO

from gradserve_common.store.buckets.bucket import Bucket, blob_key, file_key, storage_errors
from gradserve_common.store.buckets.cache_room import PARTIAL, CacheRoom, Place, note_use, open_held
from gradserve_common.store.buckets.stamps import (
    SMALL_BYTES,
    Corrupt,
    Stamps,
    has_digest,
    hash_for,
    is_digest_of,
    stamp_of,
)

POLL_SECONDS = 0.05
STALLED_SECONDS = 10  # after which we no longer wait for another's download


class Cache:
    def __init__(self, bucket: Bucket, folder: Path, bound: int, min_free_bytes: int) -> None:
        self._bucket, self._folder = bucket, folder
        self._room = CacheRoom(folder, bound, min_free_bytes)
        # Each process checks a file once, and again if it changes. So nothing needs syncing against a power cut.
        self._checked = Stamps()
        self._damaged_at: dict[Path, float] = {}

    async def open(self, tenant: str, digest: str, size: int) -> BinaryIO:
        """A read-only file with a descriptor of its own."""
        return await self._open(blob_key(tenant, digest), self._path(tenant, digest), size, digest)

    async def open_result(self, tenant: str, key: str, size: int, digest: str | None) -> BinaryIO:
        """As `open`. The copy is named after its key, since a result's digest is too weak to look one up by."""
        return await self._open(key, self._path(tenant, hashlib.sha256(key.encode()).hexdigest()), size, digest)

    async def _open(self, key: str, path: Path, size: int, digest: str | None) -> BinaryIO:
        """An old result has no digest, and is checked by its size."""
        with storage_errors():
            while (file := await self._open_cached(path, size, digest)) is None:
                if place := await asyncio.to_thread(self._room.reserve, path, size, keep=not _is_stalled(path)):
                    return await self._fetch(key, path, size, digest, place)
                await asyncio.sleep(POLL_SECONDS)
            return file

    async def was_damaged(self, tenant: str, digest: str, size: int, since: float) -> bool:
        """Whether a copy that was opened at that time has gone bad."""
        path = self._path(tenant, digest)
        with storage_errors():
            if file := await self._open_cached(path, size, digest):
                file.close()
        return self._damaged_at.get(path, since) > since

    async def tidy(self) -> None:
        with storage_errors():
            await asyncio.to_thread(self._room.tidy)

    def _path(self, tenant: str, digest: str) -> Path:
        return self._folder / file_key(tenant, "cached", digest.removeprefix("sha256:"))

    async def _open_cached(self, path: Path, size: int, digest: str | None) -> BinaryIO | None:
        with suppress(FileNotFoundError), ExitStack() as unless_sound:
            file = unless_sound.enter_context(open_held(path))
            stamp = stamp_of(file.fileno())
            is_known = size > SMALL_BYTES and self._checked.has(str(path), stamp)
            if stamp.size == size and (is_known or digest is None or await has_digest(file, size, digest)):
                if not is_known:
                    self._checked.add(str(path), stamp)
                note_use(path)
                unless_sound.pop_all()
                return file
            self._damaged_at[path] = time.monotonic()
            await asyncio.to_thread(path.unlink)
        return None

    async def _fetch(self, key: str, path: Path, size: int, digest: str | None, place: Place) -> BinaryIO:
        whole = hash_for(digest or "")

        def append(piece: bytes) -> None:
            whole.update(piece)
            place.writer.write(piece)

        try:
            with place.writer:
                async with aclosing(await self._bucket.stream(key, size)) as pieces:
                    async for piece in pieces:
                        await asyncio.to_thread(append, piece)
            if digest is not None and not is_digest_of(whole, digest):
                raise Corrupt(key)
            if place.path is not None:
                with suppress(FileNotFoundError):  # someone has emptied the folder, as they may
                    place.path.rename(path)
                self._checked.add(str(path), stamp_of(place.reader.fileno()))
                note_use(path)
        except BaseException:
            if place.path is not None:
                place.path.unlink(missing_ok=True)
            place.reader.close()
            raise
        return place.reader


def _is_stalled(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - path.with_suffix(PARTIAL).stat().st_mtime > STALLED_SECONDS
    return False
