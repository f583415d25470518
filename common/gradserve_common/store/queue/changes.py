"""Wakes those who wait on a job. They all share one subscription, so their number costs Redis nothing."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain

from redis.exceptions import RedisError

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.records import JobRecord
from gradserve_common.store.database import RETRY_SECONDS, Database
from gradserve_common.store.queue.views import to_record

CHANNEL = "gs:changes"
# A connection can die unnoticed, and a worker can come or go: look again this often, whatever was heard.
LOOK_AGAIN_SECONDS = 5


class Watch:
    def __init__(self) -> None:
        self._changed = asyncio.Event()
        self.ending: JobRecord | None = None  # the last record, if it was heard

    def wake(self) -> None:
        self._changed.set()

    async def changed(self, within: float = LOOK_AGAIN_SECONDS) -> None:
        """Return once the job may have changed since the last call, or after `within` seconds."""
        timer = asyncio.get_running_loop().call_later(min(within, LOOK_AGAIN_SECONDS), self.wake)
        try:
            await self._changed.wait()
            self._changed.clear()
        finally:
            timer.cancel()


class Changes:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._watches: defaultdict[str, set[Watch]] = defaultdict(set)
        self._endings: defaultdict[str, set[Watch]] = defaultdict(set)

    @contextmanager
    def watch(self, job_id: str, *, only_end: bool = False) -> Iterator[Watch]:
        """Start watching before reading the record, or a change in between is missed."""
        watches, watch = self._endings if only_end else self._watches, Watch()
        watches[job_id].add(watch)
        try:
            yield watch
        finally:
            watches[job_id].discard(watch)
            if not watches[job_id]:
                del watches[job_id]

    async def listen(self) -> None:
        while True:
            with suppress(RedisError, OSError):
                async with self._database.redis.pubsub() as subscription:
                    await subscription.subscribe(CHANNEL)
                    async for message in subscription.listen():
                        self._hear(message["data"] if message["type"] == "message" else None)
            await asyncio.sleep(RETRY_SECONDS)

    def _hear(self, change: str | None) -> None:
        if change is None:  # subscribed anew, so anything may have been missed
            for watch in chain(*self._watches.values(), *self._endings.values()):
                watch.wake()
            return
        job_id, _, view = change.partition(" ")
        for watch in chain(self._watches.get(job_id, ()), self._endings.get(job_id, ()) if view else ()):
            with suppress(Refusal):  # which its reader meets too
                watch.ending = to_record(json.loads(view)) if view else None
            watch.wake()
