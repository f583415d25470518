"""Jobs as workers see them. An attempt's number is its token: only the newest may change the record."""

import json
from contextlib import suppress
from dataclasses import dataclass

import structlog
from pydantic import BaseModel

from gradserve_common.protocol.codes import about
from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.records import Progress
from gradserve_common.settings import MIB
from gradserve_common.store.blobs.room import HOW_TO_MAKE_ROOM, QUOTA_SETTING, Room
from gradserve_common.store.buckets.bucket import Bucket, file_key, result_key
from gradserve_common.store.database import Database, Wait, pairs
from gradserve_common.store.errors import BucketDown, DatabaseDown
from gradserve_common.store.queue.jobs import new_job_id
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


class SavedState(BaseModel):
    name: str  # of its file: JOB.ATTEMPT.NUMBER
    size: int
    digest: str
    spent_s: float  # of its job's time


@dataclass(frozen=True)
class Claim:
    job_id: str
    tenant: str
    attempt: int
    pool: Pool
    request: str  # JSON, or the digest of the blob that holds it
    blob_sizes: dict[str, int]
    devices: int = 1
    state: SavedState | None = None  # its own, or that of the job which it resumes
    parents_state: SavedState | None = None
    share: int | None = None  # its number, if it is a share of a spread
    stage: str | None = None  # the pass that it is to make, or that its shares have made
    shares: tuple[str, ...] = ()  # of that pass
    all_shares: tuple[str, ...] = ()


class Attempts:
    def __init__(self, database: Database, bucket: Bucket, tickets: Tickets, room: Room, lease_seconds: float) -> None:
        self._database, self._bucket, self._tickets, self._room = database, bucket, tickets, room
        self._lease = lease_seconds

    async def claim_next_to_arrive(self, pool: Pool, slot: str, devices: int = 1) -> Claim | None:
        """Linger on the ticket in hand. Small jobs come in runs, and a new ticket adds a fifth to such a job's time."""
        bell = await self._database.run("linger", pool, slot, LINGER_SECONDS)
        return await self.claim(pool, slot, devices, (bell, LINGER_SECONDS)) if bell else None

    async def claim(self, pool: Pool, slot: str, devices: int = 1, after: Wait | None = None) -> Claim | None:
        """The next job that needs at most so many devices."""
        answer = await self._database.run("claim", pool, slot, devices, self._lease, LOST, after=after)
        if answer is None:
            return None
        job_id, tenant, attempt, request, blobs, needed, state, parents_state, share, stage, shares, all_shares = answer
        return Claim(
            *(job_id, tenant, attempt, pool, request),
            blob_sizes={digest: int(size) for digest, size in pairs(blobs.split()).items()},
            devices=needed,
            state=state and SavedState.model_validate_json(state),
            parents_state=parents_state and SavedState.model_validate_json(parents_state),
            share=None if share is None else int(share),
            stage=stage,
            shares=tuple((shares or "").split()),
            all_shares=tuple((all_shares or "").split()),
        )

    async def wake(self, pool: Pool, slots: list[str]) -> None:
        await self._database.run("wake", pool, *slots)

    async def note_slots(self, claim: Claim, slots: list[str]) -> None:
        await self._database.run("gang", claim.job_id, claim.attempt, " ".join(slots))

    async def note_state(self, claim: Claim, state: SavedState) -> str | None:
        """Why it is not the job's state from now on, if it is not."""
        arguments = claim.job_id, claim.attempt, state.model_dump_json(), state.size
        while refusal := await self._database.run("state_note", *arguments):
            if refusal[0] == "lost":
                return "the job is no longer this attempt's"
            if not await self._has_made_room(claim, *refusal[1:]):
                return f"it would take your blobs and results past their limit ({QUOTA_SETTING})"
        return None

    async def disown_states(self, claim: Claim, names: list[str]) -> None:
        """After the attempt has ended: those that it began to store, and did not see through."""
        await self._database.run("state_disown", claim.tenant, claim.job_id, *names)

    async def spread(self, claim: Claim, stage: str, count: int) -> bool:
        """End the attempt, until so many jobs have each made this pass over a share. False if it no longer counts."""
        ids = [new_job_id() for _ in range(count)]
        unheard = await self._database.run("spread", claim.job_id, claim.attempt, stage, *ids)
        with suppress(DatabaseDown):  # reconciling adds the tickets
            for _ in range(unheard or 0):
                await self._tickets.add(claim.pool)
        return unheard is not None

    async def report(self, claim: Claim, progress: Progress) -> bool:
        """Renew the lease. False means that the job was canceled, or given to another worker."""
        arguments = claim.job_id, claim.attempt, self._lease, progress.model_dump_json()
        return bool(await self._database.run("report", *arguments))

    async def finish(
        self, claim: Claim, progress: Progress, ending: Ending, *, keeps_state: bool = False
    ) -> str | None:
        """The job's new status, or None if this attempt no longer counts.

        It adds the job's wait to `ending`, and makes a failure of it if the tenant has no room for its result.
        """
        status = await self._finish(claim, progress, ending, "unsynced", keeps_state)
        if status != "unsynced":
            return status
        try:
            await self._bucket.flush([result_key(claim.tenant, claim.job_id, claim.attempt)])
        except BucketDown as error:
            log.warning("result not synced", cause=str(error))
            hint = "Check the disk of the blob storage, then send the job again."
            ending.error = JobFailure("internal", "The blob storage could not sync the job's result.", hint).info()
        return await self._finish(claim, progress, ending, "synced", keeps_state)

    async def _finish(
        self, claim: Claim, progress: Progress, ending: Ending, result_state: str, keeps_state: bool
    ) -> str | None:
        verdict = "succeeded" if ending.error is None else "retry" if about(ending.error.code).retried else "failed"
        peak_mib, outcome = ending.stats.peak_memory_mib, ending.model_dump_json()
        answer: list[str] | None = await self._database.run(
            "finish",
            *(claim.job_id, claim.attempt, verdict, progress.model_dump_json(), outcome),
            *(ending.error.code if ending.error else "", "" if peak_mib is None else round(peak_mib * MIB)),
            *(ending.result_bytes, ending.brief().model_dump_json() if len(outcome) > BRIEF_ENOUGH else ""),
            *(result_state, int(keeps_state)),
        )
        if answer is None:
            return None
        if answer[0] == "over_quota":
            if not await self._has_made_room(claim, *answer[1:]):
                _fail_for_quota(claim, ending, quota=int(answer[1]))
            return await self._finish(claim, progress, ending, result_state, keeps_state)
        status, queued_s = answer
        ending.stats.queued_s = float(queued_s)
        if status == "queued" or claim.share is not None:  # the last share queues its parent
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

    async def delete_dropped(self) -> None:
        """Saved states, and the results of shares, once their jobs have no more need of them."""
        files = await self._database.run("dropped")
        while files:
            await self._bucket.each(lambda file: self._bucket.delete(file_key(*json.loads(file))), files)
            files = await self._database.run("dropped", *files)

    async def _has_made_room(self, claim: Claim, quota: str, added: str) -> bool:
        with suppress(BucketDown):  # the count has gone down all the same
            return await self._room.make(claim.tenant, int(added), int(quota))
        return True


def _fail_for_quota(claim: Claim, ending: Ending, quota: int) -> None:
    message = (
        f"The job's result has {ending.result_bytes:,} bytes, and with it your blobs and results would "
        f"pass the limit of {quota:,} ({QUOTA_SETTING})."
    )
    error = JobFailure("storage_full", message, HOW_TO_MAKE_ROOM, limit=quota, setting=QUOTA_SETTING).info()
    if claim.share is not None:
        error.hint = f"Each share's result is stored until all are merged, so a lower spread needs less. {error.hint}"
        error.details["share"] = claim.job_id
    ending.error, ending.tensors, ending.result_bytes, ending.has_plot = error, {}, 0, False


def _log_change(event: str, status: str, **job: object) -> None:
    if event == "lease lost":
        log.warning(event, **job)
    if status == "queued":
        log.warning("job retried", code="worker_lost", **job)
    else:
        log.info("job ended", status=status, code="worker_lost" if status == "failed" else None, **job)
