"""One attempt's traffic with S3: blobs are fetched ahead of need, an outage is sat out, and a cancel is heeded."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import BinaryIO, TypeVar

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.store.blobs.index import Blobs
from gradserve_common.store.buckets.s3 import S3
from gradserve_common.store.buckets.s3_access import S3Down
from gradserve_common.store.errors import BucketDown, BucketFull
from gradserve_common.store.queue.attempts import Claim

T = TypeVar("T")

# What is fetched ahead is held open, so it is there when it is needed, however small the cache.
AHEAD_FILES, AHEAD_BYTES = 16, 2 * 2**30


class Transfers:
    def __init__(self, claim: Claim, bucket: S3, blobs: Blobs) -> None:
        self._claim, self._bucket, self._blobs = claim, bucket, blobs
        self._order: list[str] = []
        self._places: dict[str, int] = {}
        self._asked: set[str] = set()
        self._ahead: dict[str, asyncio.Task[BinaryIO]] = {}
        self._wait: asyncio.Timeout | None = None
        self._abandoned = False
        # Of the last transfer, if it did not end: what it was, and what held it up.
        self.doing: str | None = None
        self.outage: S3Down | None = None

    def expect(self, request: str) -> list[str]:
        """The job's blobs in the order that its request names them, which is much the order of their use."""
        sizes = self._claim.blob_sizes
        named = dict.fromkeys([*re.findall(r"sha256:[0-9a-f]{64}", request), *sizes])
        self._order = [digest for digest in named if digest in sizes and digest != self._claim.request]
        self._places = {digest: place for place, digest in enumerate(self._order)}
        return self._order

    async def fetch(self, digest: str) -> BinaryIO:
        early = self._ahead.pop(digest, None) or asyncio.create_task(self._open(digest))
        self._fetch_ahead_of(digest)
        try:
            return await self.wait_for("fetching the job's files", partial(self._take, digest, [early]))
        except BaseException:
            _drop(early)
            raise

    async def wait_for(self, doing: str, step: Callable[[], Awaitable[T]]) -> T:
        self.doing, self.outage = doing, None
        try:
            async with asyncio.timeout(0 if self._abandoned else None) as self._wait:
                answer = await self._bucket.patiently(step, partial(setattr, self, "outage"))
        except TimeoutError:
            raise JobFailure("canceled", "The job is no longer this worker's.", "") from None
        except S3Down:
            raise self.failure() from None
        finally:
            self._wait = None
        self.doing = self.outage = None
        return answer

    def failure(self) -> JobFailure:
        return JobFailure(
            "internal",
            f"The blob storage stayed out of service while the worker was {self.doing}. {self.outage}.",
            "The job is not at fault. Send it again once the storage is back, which GET /readyz shows.",
            part="blob_storage",
        )

    def abandon(self) -> None:
        self._abandoned = True
        if self._wait is not None and not self._wait.expired():
            self._wait.reschedule(0)

    def drop_ahead(self) -> None:
        while self._ahead:
            _drop(self._ahead.popitem()[1])

    async def _take(self, digest: str, early: list[asyncio.Task[BinaryIO]]) -> BinaryIO:
        if early:
            with suppress(BucketDown):  # which may be long over
                return await early.pop()
        try:
            return await self._open(digest)
        except BucketFull:
            await asyncio.gather(*self._ahead.values(), return_exceptions=True)
            self.drop_ahead()  # which may be what takes the room
            return await self._open(digest)

    def _fetch_ahead_of(self, digest: str) -> None:
        if digest in self._asked:  # another pass over the data
            self._asked.clear()
        self._asked.add(digest)
        sizes, start = self._claim.blob_sizes, self._places.get(digest, 0) + 1
        for following in self._order[start : start + AHEAD_FILES]:
            if len(self._ahead) >= AHEAD_FILES or sum(sizes[held] for held in self._ahead) >= AHEAD_BYTES:
                break
            if following not in self._ahead and following not in self._asked:
                self._ahead[following] = asyncio.create_task(self._open(following))

    async def _open(self, digest: str) -> BinaryIO:
        return await self._blobs.open(self._claim.tenant, digest, self._claim.blob_sizes[digest])


def _drop(fetching: asyncio.Task[BinaryIO]) -> None:
    def close(ended: asyncio.Task[BinaryIO]) -> None:
        if not ended.cancelled() and ended.exception() is None:
            ended.result().close()

    if fetching.done():
        close(fetching)
    else:
        fetching.cancel()
        fetching.add_done_callback(close)
