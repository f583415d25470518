"""Reading, listing, canceling and deleting jobs."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.records import JobPage, JobRecord, JobReply, Status
from gradserve_common.store.errors import DatabaseDown
from gradserve_service.context import Context, caller
from gradserve_service.openapi import PREFER
from gradserve_service.queries import allow_only
from gradserve_service.waiting import preferences, reply, wait_for_end

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


@router.get("")
async def list_jobs(
    request: Request,
    status: Status | None = None,
    kind: str | None = None,
    tag: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,15}$", description="A page's `next_cursor`.")] = None,
    brief: Annotated[bool, Query(description="Leaves the long parts out of a long record.")] = False,
) -> JobPage:
    """Your jobs, newest first."""
    allow_only(request, "status", "kind", "tag", "limit", "cursor", "brief")
    context, tenant = caller(request)
    return await context.store.jobs.page(
        tenant, {"status": status, "kind": kind, "tag": tag}, limit, cursor, brief=brief
    )


@router.get("/{id}", response_model=JobReply, openapi_extra={"parameters": [PREFER]})
async def read_job(request: Request, id: str) -> Response:
    """The job's record."""
    context, tenant = caller(request)
    wishes = preferences(request)
    with context.changes.watch(id, only_end=True) as watch:
        record = await wait_for_end(request, await context.store.jobs.read(tenant, id), watch, wishes.wait)
    return await reply(request, record, wishes)


@router.get("/{id}/request")
async def read_request(request: Request, id: str) -> dict[str, Any]:
    """What the job was asked, with the defaults filled in. It has no tensors, and only the names of `env`."""
    context, tenant = caller(request)
    return await context.store.jobs.request(tenant, id)


@router.post("/{id}/cancel")
async def cancel_job(request: Request, id: str) -> JobRecord:
    """Stop the job. One that has ended stays as it is."""
    context, tenant = caller(request)
    return await context.store.jobs.cancel(tenant, id)


@router.delete("/{id}", status_code=204)
async def delete_job(request: Request, id: str) -> None:
    """Forget an ended job, with its result and its logs."""
    context, tenant = caller(request)
    await context.store.jobs.forget(tenant, id)


@router.get("/{id}/events", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}})
async def follow_job(request: Request, id: str) -> Response:
    """Server-sent events: the record now, and again as it changes, until the job ends."""
    context, tenant = caller(request)
    await context.store.jobs.read(tenant, id)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(_events(context, tenant, id), headers=headers, media_type="text/event-stream")


async def _events(context: Context, tenant: str, job_id: str) -> AsyncIterator[str]:
    last = None
    with context.changes.watch(job_id) as watch, suppress(Refusal):  # refused once the job is deleted
        while True:
            with suppress(DatabaseDown):
                record = await context.store.jobs.read(tenant, job_id)
                yield ": waiting\n\n" if record == last else f"data: {record.model_dump_json()}\n\n"
                if record.ended:
                    return
                last = record
            await watch.changed()
