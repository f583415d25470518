"""The earlier results that an attempt may read. A sandbox maps them, so they must stay as they are until it is done."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import BinaryIO, NamedTuple

from gradserve_common.protocol.errors import JobFailure, Refusal
from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.files import results_in
from gradserve_common.store import Store
from gradserve_common.store.buckets.stamps import stamp_of
from gradserve_common.store.database import persist
from gradserve_common.store.errors import BucketFull
from gradserve_common.store.queue.attempts import Claim
from gradserve_worker.supervisor.sandboxes.link import Garbled
from gradserve_worker.supervisor.storage.transfers import Transfers


class Input(NamedTuple):
    file: BinaryIO
    kind: str  # of the job that made it
    version: str  # of the file's stamp, when it was found sound


class JobInputs:
    def __init__(self, claim: Claim, store: Store, transfers: Transfers | None) -> None:
        self._tenant, self._store, self._transfers = claim.tenant, store, transfers
        self._fields: dict[str, str] = {}
        self._held: dict[str, Input] = {}
        self._shares, self._opening = claim.shares, asyncio.Lock()
        self.warnings_of_shares: dict[str, str] = {}

    @contextmanager
    def named_in(self, request: Request) -> Iterator[None]:
        """Each is opened once, and held for all the job's runs."""
        self._fields = results_in(request)
        try:
            yield
        finally:
            while self._held:
                self._held.popitem()[1].file.close()

    @asynccontextmanager
    async def opened(self, job_id: str) -> AsyncIterator[Input]:
        if job_id in self._shares:  # there may be more of them than can be held open
            share = await self._open(job_id)
            with share.file:
                yield share
            return
        if job_id not in self._fields:
            raise Garbled("a request for a result that its job does not name")
        async with self._opening:
            if job_id not in self._held:
                self._held[job_id] = await self._open(job_id)
        yield self._held[job_id]

    def check_unchanged(self) -> None:
        """Raises if what the job has made may come from damage. The next attempt then checks the file's digest."""
        for job_id, held in self._held.items():
            if stamp_of(held.file.fileno()).version != held.version:
                message = f"The result of job {job_id} changed on the worker's disk while this job used it."
                hint = "Find what writes to the blob storage or to the worker's cache. Then send the job again."
                raise JobFailure("internal", message, hint, job=job_id)

    async def _open(self, job_id: str) -> Input:
        try:
            record = await persist(partial(self._store.jobs.read, self._tenant, job_id))
            step = partial(self._store.results.open, self._tenant, record)
            file = await (self._transfers.wait_for("fetching an earlier result", step) if self._transfers else step())
        except BucketFull as full:
            hint = "Give the workers more disk, then send the job again."
            raise JobFailure("storage_full", f"There is no room for job {job_id}'s result: {full}.", hint) from None
        except (FileNotFoundError, Refusal):
            field = self._fields.get(job_id, "a share of the spread")
            raise JobFailure(
                "invalid_data",
                f"The result of job {job_id}, given as {field}, is gone from the blob storage, cut short or damaged.",
                "Run that job again, and name the new one.",
                file=field,
                job=job_id,
            ) from None
        if job_id in self._shares:
            self.warnings_of_shares |= zip(record.warnings, record.warning_codes, strict=True)
        return Input(file, record.kind, stamp_of(file.fileno()).version)
