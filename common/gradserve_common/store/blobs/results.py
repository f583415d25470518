"""A result's digest, which its record keeps, and reading that never gives a damaged result whole."""

from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import BinaryIO

import structlog
import xxhash

from gradserve_common.protocol.records import JobRecord
from gradserve_common.store.buckets.bucket import Bucket, result_key, storage_errors
from gradserve_common.store.buckets.cache import Cache
from gradserve_common.store.buckets.stamps import Corrupt, Stamps, feed, has_digest, stamp_of

PREFIX = "xxh3-128:"  # ten times as fast as SHA-256, and nothing is looked up by it
IN_MEMORY_BYTES = 4 * 2**20
log = structlog.get_logger()


async def result_digest(descriptor: int, size: int) -> str:
    whole = xxhash.xxh3_128()
    await feed(whole.update, descriptor, size)
    return PREFIX + whole.hexdigest()


class Results:
    """Raises `FileNotFoundError` for a result that is gone or damaged. One with no digest is checked by its size."""

    def __init__(self, bucket: Bucket, cache: Cache | None) -> None:
        self._bucket, self._cache = bucket, cache
        self._sound = Stamps()
        self._damaged: set[str] = set()

    async def read(self, tenant: str, record: JobRecord) -> bytes:
        """For a small one."""
        key = result_key(tenant, record.id, record.attempts)
        with await self._bucket.open_whole(key, record.result_bytes) as file:
            content = file.read()
        self._judge(key, record, xxhash.xxh3_128_hexdigest(content))
        return content

    async def open(self, tenant: str, record: JobRecord) -> BinaryIO:
        """For a job that names it: a read-only file on this machine's disk."""
        key = result_key(tenant, record.id, record.attempts)
        return await self.open_file(tenant, key, record.result_bytes, record.result_digest)

    async def open_file(self, tenant: str, key: str, size: int, digest: str | None) -> BinaryIO:
        if self._cache is not None:
            return await self._cache.open_result(tenant, key, size, digest)
        with ExitStack() as unless_sound, storage_errors():
            file = unless_sound.enter_context(await self._bucket.open_whole(key, size))
            stamp = stamp_of(file.fileno())
            if digest is not None and not self._sound.has(key, stamp):
                if not await has_digest(file, size, digest):
                    raise Corrupt(key)
                if size > IN_MEMORY_BYTES:
                    self._sound.add(key, stamp)
            unless_sound.pop_all()
        return file

    async def stream(self, tenant: str, record: JobRecord, *, check_first: bool = False) -> AsyncGenerator[bytes]:
        """A large one is checked as it goes, and raises in place of its last piece.

        It is also checked ahead, so that it can be refused in words, if there is cause to doubt it. A caller that
        reads only its start must ask to `check_first`.
        """
        key = result_key(tenant, record.id, record.attempts)
        if record.result_bytes <= IN_MEMORY_BYTES:
            return _each([piece async for piece in await self._open(key, record)])
        if record.result_digest and record.ended_at and (stamp := await self._bucket.stamp(key)):
            is_doubted = key in self._damaged or stamp.changed_ns > record.ended_at.timestamp() * 1e9
            if (check_first or is_doubted) and not self._sound.has(key, stamp):
                async for _ in await self._open(key, record):
                    pass
                self._sound.add(key, stamp)
        return await self._open(key, record)

    async def _open(self, key: str, record: JobRecord) -> AsyncGenerator[bytes]:
        return self._checked(key, record, await self._bucket.stream(key, record.result_bytes))

    async def _checked(self, key: str, record: JobRecord, pieces: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
        whole, left = xxhash.xxh3_128(), record.result_bytes
        async with aclosing(pieces):
            async for piece in pieces:
                whole.update(piece)
                left -= len(piece)
                if left <= 0:
                    self._judge(key, record, whole.hexdigest())
                yield piece
        if left:
            raise Corrupt(key)

    def _judge(self, key: str, record: JobRecord, found: str) -> None:
        if record.result_digest not in (None, PREFIX + found):
            log.warning("damaged result", job_id=record.id, file=key)
            self._sound.discard(key)
            self._damaged.add(key)
            raise Corrupt(key)


async def _each(pieces: list[bytes]) -> AsyncGenerator[bytes]:
    for piece in pieces:
        yield piece
