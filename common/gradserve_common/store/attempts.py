"""Jobs as workers see them. An attempt's number is its token: only the newest may change the record."""

import json
from contextlib import suppress
from dataclasses import dataclass

import structlog

from gradserve_common.protocol.errors import RETRIED, JobFailure
from gradserve_common.protocol.records import Progress
from gradserve_common.settings import MIB
from gradserve_common.store.buckets.bucket import Bucket, BucketDown, result_key
from gradserve_common.store.database import Database, DatabaseDown, Wait, pairs
from gradserve_common.store.tickets import Pool, Tickets
from gradserve_common.store.views import Ending

LINGER_SECONDS = 1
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
    def __init__(self, database: Database, bucket: Bucket, tickets: Tickets, lease_seconds: float) -> None:
        self._bucket = bucket
        self._database, self._tickets, self._lease = database, tickets, lease_seconds

    async def claim_next_to_arrive(self, pool: Pool, slot: str) -> Claim | None:
        """Linger on the ticket in hand. Small jobs come in runs, and a new ticket is a fifth of such a job's time."""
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
        """The job's new status, or None if this attempt no longer counts. Adds the job's wait to `ending`."""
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
        verdict = "succeeded" if ending.error is None else "retry" if ending.error.code in RETRIED else "failed"
        peak_mib = ending.stats.peak_memory_mib
        answer: tuple[str, str] | None = await self._database.run(
            "finish",
            *(claim.job_id, claim.attempt, verdict, progress.model_dump_json(), ending.model_dump_json()),
            *(ending.error.code if ending.error else "", "" if peak_mib is None else round(peak_mib * MIB)),
            result_state,
        )
        if answer is None:
            return None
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


def _log_change(event: str, status: str, **job: object) -> None:
    if event == "lease lost":
        log.warning(event, **job)
    if status == "queued":
        log.warning("job retried", code="worker_lost", **job)
    else:
        log.info("job ended", status=status, code="worker_lost" if status == "failed" else None, **job)
