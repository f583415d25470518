"""Sending a job."""

from contextlib import suppress

import structlog
from fastapi import APIRouter, Request, Response

from gradserve_common.protocol.records import SWEEP_HEADER, JobReply
from gradserve_common.protocol.registry import stays_on_service
from gradserve_common.store.errors import DatabaseDown
from gradserve_common.store.queue.jobs import new_job_id
from gradserve_service.confirming import confirm_or_refuse
from gradserve_service.context import caller
from gradserve_service.openapi import JOB_BODY, PREFER, RETENTION, header
from gradserve_service.retention import retention
from gradserve_service.submission import Submission
from gradserve_service.sweeps import SWEEP_EXAMPLE, sweep_part
from gradserve_service.waiting import preferences, reply, wait_for_end

log = structlog.get_logger()
router = APIRouter(tags=["jobs"])
ONCE = header("Idempotency-Key", "With the same key, the same job gives the first one's record, and another is 422.")
SWEEP = header(SWEEP_HEADER, f"As in `{SWEEP_EXAMPLE}`. The dashboard shows jobs with one key as one entry.")


@router.post(
    "/v1/jobs",
    status_code=202,
    response_model=JobReply,
    responses={200: {"model": JobReply, "description": "The job ended in time, failed or not."}},
    openapi_extra={"requestBody": JOB_BODY, "parameters": [PREFER, ONCE, RETENTION, SWEEP]},
)
async def submit_job(request: Request) -> Response:
    """Queue a job, given as JSON, or as the part `job` beside the files that it names."""
    context, tenant = caller(request)
    wishes, job_id = preferences(request), new_job_id()
    with context.changes.watch(job_id, only_end=True) as watch:
        with Submission(context.settings, context.store.bucket) as submission:
            job = await submission.read(request.headers.get("content-type", ""), request.stream())
            once = request.headers.get("idempotency-key", "")
            record = await context.store.jobs.submit(
                tenant,
                job,
                submission.parts.values(),
                job_id=job_id,
                once=once,
                is_unattended=not (wishes.wait or wishes.volatile),
                retention=retention(request),
                sweep=sweep_part(request.headers.get(SWEEP_HEADER), job),
            )
        # The job is accepted. Whatever happens to Redis now, its sender must learn the id.
        with suppress(DatabaseDown):
            if record.id == job_id:
                log.info("job accepted", job_id=job_id, tenant=tenant, kind=record.kind)
                record = await wait_for_end(request, record, watch, wishes.wait)
            else:
                with context.changes.watch(record.id, only_end=True) as earlier:
                    earlier.wake()
                    record = await wait_for_end(request, record, earlier, wishes.wait)
    status = 200 if wishes.wait and record.ended else 202
    is_left_here = status == 202 or (record.status == "succeeded" and stays_on_service(record.kind))
    if is_left_here and not wishes.volatile:
        await confirm_or_refuse(context.store, tenant, record.id)
    response = await reply(request, record, wishes, status)
    response.headers["Location"] = f"/v1/jobs/{record.id}"
    return response
