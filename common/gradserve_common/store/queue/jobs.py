"""Jobs as their tenants see them: submitted, read, listed, canceled and forgotten."""

import asyncio
import hashlib
import json
import os
import secrets
import time
from collections.abc import Awaitable, Collection, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from gradserve_common.protocol.description import described
from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.fields import DRAWN_SEEDS, FreshNoise, ModelRequest, OnDevices, Request, Resuming
from gradserve_common.protocol.files import files_in
from gradserve_common.protocol.records import JobPage, JobRecord, Retention, SweepPart
from gradserve_common.protocol.registry import JOB_REQUEST, stays_on_service
from gradserve_common.store.blobs.index import Blobs, Incoming, Verdict
from gradserve_common.store.buckets.bucket import Bucket, blob_key, log_key, result_key
from gradserve_common.store.database import Database
from gradserve_common.store.errors import DatabaseDown
from gradserve_common.store.queue.inputs import inputs_of, no_result
from gradserve_common.store.queue.tickets import Tickets
from gradserve_common.store.queue.views import VERSION, to_record

# A longer request holds inline tensors or a great many batches. It is kept as a blob, out of Redis's memory.
MAX_REQUEST_IN_REDIS = 4096


class Jobs:
    def __init__(self, database: Database, bucket: Bucket, blobs: Blobs, tickets: Tickets, max_queued: int) -> None:
        self._database, self._bucket, self._blobs, self._tickets = database, bucket, blobs, tickets
        self._max_queued = max_queued

    async def submit(
        self,
        tenant: str,
        request: Request,
        parts: Collection[Incoming] = (),
        *,
        job_id: str = "",
        once: str = "",
        is_unattended: bool = False,
        retention: Retention = "keep",
        sweep: SweepPart | None = None,
    ) -> JobRecord:
        """Accept a job that names only blobs, `parts` among them. `once` is its idempotency key.

        If it `is_unattended`, its files are checked and synced first: its sender will not be there to send them again.
        """
        started, text = time.monotonic(), request.model_dump_json(exclude_defaults=True)
        # Of the request as it was sent, so that sending it again with its key is the same job.
        fingerprint = _hash(text if len(text) <= MAX_REQUEST_IN_REDIS else f"sha256:{_digest(text)}")
        resumes = request.resume.job if isinstance(request, Resuming) and request.resume else ""
        if isinstance(request, FreshNoise) and resumes and "seed" not in request.model_fields_set:
            request = await self._with_seed_of(resumes, tenant, request)
            text = request.model_dump_json(exclude_defaults=True)
        elif isinstance(request, FreshNoise) and request.lacks_seed:
            request = request.model_copy(update={"drawn_seed": secrets.randbelow(DRAWN_SEEDS)})
            text = request.model_dump_json(exclude_defaults=True)
        inputs = inputs_of(request)
        sizes: dict[str, int | str] = {str(file.blob): "" for file in files_in(request)}
        await self._blobs.write_all(tenant, parts)
        sizes |= {part.digest: part.size for part in parts}
        description = ""
        if len(text) > MAX_REQUEST_IN_REDIS:
            description = json.dumps(described(request))  # the blob may go before the record does
            text, size = await self._store_request(tenant, text)
            sizes[text] = size
        if is_unattended:
            await self._blobs.drop_damaged(tenant, [digest for digest, size in sizes.items() if size == ""])
            await self._bucket.flush(blob_key(tenant, digest) for digest in sizes)
        job_id = job_id or new_job_id()
        variables = sorted(request.env or ()) if isinstance(request, ModelRequest) else []
        known = {"id": job_id, "kind": request.kind, "tags": request.tags, "seed": request.noise_seed, "env": variables}
        head = json.dumps(known | ({"sweep": sweep.model_dump()} if sweep else {}), ensure_ascii=False)
        facts = VERSION, tenant, job_id, head, text, request.device, once and _hash(once), fingerprint
        results = " ".join(inputs), int(stays_on_service(request.kind))
        devices = request.devices if isinstance(request, OnDevices) else 1

        def accept() -> Awaitable[Verdict]:
            terms = self._max_queued, time.monotonic() - started, self._blobs.room.quota
            kept = "keep" if request.tags else retention
            blobs = chain.from_iterable(sizes.items())
            others = kept, devices, resumes, description, sweep.id if sweep else ""
            return self._database.run("submit", *facts, *results, *terms, *others, *blobs)

        written = [digest for digest, size in sizes.items() if size != ""]
        verdict, answer = await self._blobs.admit(accept, tenant, written)
        if verdict in ("conflict", "no_result", "too_wide"):
            for digest in written:
                await self._blobs.delete_unless_known(tenant, digest)
        if verdict == "no_result":
            raise no_result(inputs[answer[0]], *answer)
        if verdict == "too_wide":
            text = (
                f"it is {devices}, and no worker has more than {answer[1]} of the type {answer[0]}. Give fewer, or use "
                "spread, which takes the devices of any workers."
            )
            raise Refusal("invalid_request", f"devices: {text}", fields=[{"field": "devices", "message": text}])
        if verdict == "conflict":
            message = (
                f"This Idempotency-Key was used for job {answer}, with other content. Use a new key for a new job."
            )
            fields = [{"field": "Idempotency-Key", "message": message}]
            raise Refusal("invalid_request", message, job=answer, fields=fields)
        if verdict == "blob_missing":
            message = f"{len(answer)} of the job's blobs are not here, such as {answer[0]}. Upload them to /v1/blobs."
            raise Refusal("blob_missing", message, blobs=answer)
        if verdict == "queue_full":
            message = f"You have {self._max_queued:,} queued jobs, the limit (GRADSERVE_MAX_QUEUED_JOBS). Let some end."
            raise Refusal("queue_full", message, limit=self._max_queued)
        if verdict == "needs_ticket":
            with suppress(DatabaseDown):  # the job is accepted all the same: reconciling adds its ticket
                await self._tickets.add(answer[9])
        return to_record(answer)

    async def read(self, tenant: str, job_id: str) -> JobRecord:
        return _found(job_id, await self._database.run("read", tenant, job_id))

    async def request(self, tenant: str, job_id: str) -> dict[str, Any]:
        if (found := await self._database.run("request", tenant, job_id)) is None:
            raise _unknown(job_id)
        text, description = found
        if description:
            return dict(json.loads(description))
        with suppress(FileNotFoundError):
            if text and text.startswith("sha256:"):
                text = b"".join([piece async for piece in await self._bucket.stream(blob_key(tenant, text), None)])
            if text:
                return described(await asyncio.to_thread(JOB_REQUEST.validate_json, text))
        raise Refusal("not_found", f"The request of job {job_id} is no longer stored.")

    async def cancel(self, tenant: str, job_id: str) -> JobRecord:
        return _found(job_id, await self._database.run("cancel", tenant, job_id))

    async def page(
        self, tenant: str, filters: Mapping[str, str | None], limit: int, cursor: str | None, *, brief: bool = False
    ) -> JobPage:
        indexes = [f"{field}:{value}" for field, value in filters.items() if value is not None] or ["all"]
        found = await self._database.run("list", tenant, cursor or "+inf", limit + 1, int(brief), *indexes)
        return JobPage(
            items=[to_record(view) for _, view in found[:limit]],
            next_cursor=str(found[limit - 1][0]) if len(found) > limit else None,
        )

    async def forget(self, tenant: str, job_id: str) -> None:
        record = await self.read(tenant, job_id)
        if not record.ended:
            raise Refusal("conflict", f"Job {job_id} is still {record.status}. Cancel it, or wait for it to end.")
        reader, shares = await self._database.run("forget_claim", tenant, job_id)
        if reader:
            message = f"Job {reader} needs the result of job {job_id}. Cancel it, or wait for it to end."
            raise Refusal("conflict", message, job=reader)
        for share in shares.split():
            with suppress(Refusal):  # it has been deleted already
                await self.forget(tenant, share)
        # The files go first: if we stop halfway, the record still leads to what is left.
        for attempt in range(1, record.attempts + 1):
            await self._bucket.delete(result_key(tenant, job_id, attempt))
            await self._bucket.delete(log_key(tenant, job_id, attempt))
        await self._database.run("forget", tenant, job_id)

    async def _with_seed_of(self, job_id: str, tenant: str, request: FreshNoise) -> FreshNoise:
        """Work that goes on draws the random numbers that it began with."""
        view = await self._database.run("read", tenant, job_id)
        return request.model_copy(update={"drawn_seed": to_record(view).seed if view else 0})

    async def _store_request(self, tenant: str, text: str) -> tuple[str, int]:
        blob = Incoming(self._bucket)
        try:
            await blob.write(text.encode())
            await self._blobs.write(tenant, blob)
        finally:
            blob.discard()
        return blob.digest, blob.size


def new_job_id() -> str:
    return os.urandom(10).hex()


def _hash(text: str) -> str:
    return _digest(text)[:32]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _found(job_id: str, view: list[object] | None) -> JobRecord:
    if view is None:
        raise _unknown(job_id)
    return to_record(view)


def _unknown(job_id: str) -> Refusal:
    return Refusal("not_found", f"There is no job {job_id!r}. It may have been deleted; GET /v1/jobs lists yours.")
