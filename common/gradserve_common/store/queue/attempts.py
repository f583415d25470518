"""Jobs as workers see them. An attempt's number is its token: only the newest may change the record."""

import json
from contextlib import suppress
from dataclasses import dataclass

import structlog

from gradserve_common.protocol.codes import about
from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.records import Progress
from gradserve_common.settings import MIB
from gradserve_common.store.blobs.room import HOW_TO_MAKE_ROOM, QUOTA_SETTING, Room
from gradserve_common.store.buckets.bucket import Bucket, result_key
from gradserve_common.store.database import Database, Wait, pairs
from gradserve_common.store.errors import BucketDown, DatabaseDown
from gradserve_common.store.queue.tickets import Pool, Tickets
from gradserve_common.store.queue.views import Ending

LINGER_SECONDS = 1
BRIEF_ENOUGH = 2048  # characters of an outcome, for a list of jobs to read
LOST = Ending(
    error=JobFailure(
        "worker_lost",
        "The worker that ran this job stopped answering, on the last of three attempts.",
        "Look in the workers' logs for why they stop, then send the job again.",
    ).info()
).model_dump_json()
log = structlog.get_logger()


@dataclass(frozen=True)
class Claim:
    job_id: str
    tenant: str
    attempt: int
    pool: Pool
    request: str  # JSON, or the digest of the blob that holds it
    blob_sizes: dict[str, int]


class Attempts:
    def __init__(self, database: Database, bucket: Bucket, tickets: Tickets, room: Room, lease_seconds: float) -> None:
        self._database, self._bucket, self._tickets, self._room = database, bucket, tickets, room
        self._lease = lease_seconds

    async def claim_next_to_arrive(self, pool: Pool, slot: str) -> Claim | None:
        """Linger on the ticket in hand. Small jobs come in runs, and a new ticket adds a fifth to such a job's time."""
        bell = await self._database.run("linger", pool, slot, LINGER_SECONDS)
        return await self.claim(pool, slot, (bell, LINGER_SECONDS)) if bell else None

    async def claim(self, pool: Pool, slot: str, after: Wait | None = None) -> Claim | None:
        answer = await self._database.run("claim", pool, slot, self._lease, LOST, after=after)
        if answer is None:
            return None
        job_id, tenant, attempt, request, blobs = answer
        sizes = {digest: int(size) for digest, size in pairs(blobs.split()).items()}
        return Claim(job_id, tenant, attempt, pool, request, sizes)

    async def report(self, claim: Claim, progress: Progress) -> bool:
        """Renew the lease. False means that the job was canceled, or given to another worker."""
        arguments = claim.job_id, claim.attempt, self._lease, progress.model_dump_json()
        return bool(await self._database.run("report", *arguments))

    async def finish(self, claim: Claim, progress: Progress, ending: Ending) -> str | None:
        """The job's new status, or None if this attempt no longer counts.

        It adds the job's wait to `ending`, and makes a failure of it if the tenant has no room for its result.
        """
        status = await self._finish(claim, progress, ending, "unsynced")
        if status != "unsynced":
            return status
        try:
            await self._bucket.flush([result_key(claim.tenant, claim.job_id, claim.attempt)])
        except BucketDown as error:
            log.warning("result not synced", cause=str(error))
            hint = "Check the disk of the blob storage, then send the job again."
            ending.error = JobFailure("internal", "The blob storage could not sync the job's result.", hint).info()
        return await self._finish(claim, progress, ending, "synced")

    async def _finish(self, claim: Claim, progress: Progress, ending: Ending, result_state: str) -> str | None:
        verdict = "succeeded" if ending.error is None else "retry" if about(ending.error.code).retried else "failed"
        peak_mib, outcome = ending.stats.peak_memory_mib, ending.model_dump_json()
        answer: tuple[str, str] | None = await self._database.run(
            "finish",
            *(claim.job_id, claim.attempt, verdict, progress.model_dump_json(), outcome),
            *(ending.error.code if ending.error else "", "" if peak_mib is None else round(peak_mib * MIB)),
            *(ending.result_bytes, ending.brief().model_dump_json() if len(outcome) > BRIEF_ENOUGH else ""),
            result_state,
        )
        if answer is None:
            return None
        if answer[0] == "over_quota":
            await self._make_room(claim, ending, quota=int(answer[1]))
            return await self._finish(claim, progress, ending, result_state)
        status, queued_s = answer
        ending.stats.queued_s = float(queued_s)
        if status == "queued":
            with suppress(DatabaseDown):  # reconciling adds the ticket
                await self._tickets.add(claim.pool)
        return status

    async def reconcile(self) -> None:
        """Take back the jobs of lost workers, and see that every queued job has a ticket."""
        for pool, queued in await self._database.run("reconcile", LOST):
            if queued:
                for _ in range(queued - await self._tickets.waiting(pool)):
                    await self._tickets.add(pool)
        for change in await self._database.run("unlogged"):
            _log_change(**json.loads(change))

    async def _make_room(self, claim: Claim, ending: Ending, quota: int) -> None:
        with suppress(BucketDown):  # the count has gone down all the same
            if not await self._room.make(claim.tenant, ending.result_bytes, quota):
                message = (
                    f"The job's result has {ending.result_bytes:,} bytes, and with it your blobs and results would "
                    f"pass the limit of {quota:,} ({QUOTA_SETTING})."
                )
                failure = JobFailure("storage_full", message, HOW_TO_MAKE_ROOM, limit=quota, setting=QUOTA_SETTING)
                ending.error, ending.tensors, ending.result_bytes, ending.has_plot = failure.info(), {}, 0, False


def _log_change(event: str, status: str, **job: object) -> None:
    if event == "lease lost":
        log.warning(event, **job)
    if status == "queued":
        log.warning("job retried", code="worker_lost", **job)
    else:
        log.info("job ended", status=status, code="worker_lost" if status == "failed" else None, **job)
