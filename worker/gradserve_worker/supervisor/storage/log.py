"""What an attempt prints, stored as it runs and when it ends."""

import asyncio
from contextlib import suppress

from gradserve_common.protocol.errors import Refusal
from gradserve_common.store import Store
from gradserve_common.store.buckets.bucket import log_key
from gradserve_common.store.errors import BucketDown, DatabaseDown
from gradserve_common.store.queue.attempts import Claim
from gradserve_worker.supervisor.sandboxes.tail import Tail


class JobLog:
    def __init__(self, claim: Claim, store: Store) -> None:
        self._claim, self._store = claim, store
        self._key = log_key(claim.tenant, claim.job_id, claim.attempt)
        self._logged: tuple[int, int] | None = None
        self._logging: asyncio.Task[None] | None = None

    def save_meanwhile(self, output: Tail) -> None:
        if self._logging is None or self._logging.done():
            self._logging = asyncio.create_task(self._write(output))

    async def save(self, output: Tail) -> None:
        while self._logging is not None and not self._logging.done():  # or it could land after this one
            await self._logging
        await self._write(output)

    async def _write(self, output: Tail) -> None:
        content = output.content()
        if output.received and (written := (id(output), output.received)) != self._logged:
            with suppress(BucketDown):  # no job fails for its log
                await self._store.bucket.put(self._key, content)
                self._logged = written

    async def delete_if_forgotten(self) -> None:
        """A log stays only while there is a record that leads to it."""
        if self._logging is not None:
            await self._logging
        if self._logged:
            with suppress(BucketDown, DatabaseDown):
                try:
                    await self._store.jobs.read(self._claim.tenant, self._claim.job_id)
                except Refusal:
                    await self._store.bucket.delete(self._key)
