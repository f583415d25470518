"""The list of jobs with the queue and the workers, and one job's page."""

from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from gradserve_common.protocol.records import Status
from gradserve_common.protocol.registry import KINDS
from gradserve_service.context import caller
from gradserve_service.dashboard.addresses import LIST_PARAMETERS
from gradserve_service.dashboard.job_view import WHOLE_LOG_BYTES, JobView, read_log, rows
from gradserve_service.dashboard.rendering import render
from gradserve_service.dashboard.signing_in import is_behind_tls
from gradserve_service.queries import allow_only

PAGE_JOBS = 25

router = APIRouter()


@router.get("/")
async def show_jobs(
    request: Request,
    status: Literal[Status, ""] = "",
    kind: Annotated[str, Query(max_length=200)] = "",
    tag: Annotated[str, Query(max_length=200)] = "",
    cursor: Annotated[str, Query(pattern=r"^[0-9]{0,15}$")] = "",
) -> Response:
    allow_only(request, *LIST_PARAMETERS)
    context, tenant = caller(request)
    store = context.store
    filters = {name: value for name, value in {"status": status, "kind": kind, "tag": tag}.items() if value}
    page = await store.jobs.page(tenant, filters, PAGE_JOBS, cursor, brief=True)
    return render(
        request,
        "jobs.html",
        jobs=[JobView(record) for record in page.items],
        filters=filters,
        choices={"status": get_args(Status), "kind": sorted(KINDS)},
        cursor=cursor,
        next_cursor=page.next_cursor,
        queue=await store.metrics.queue(tenant),
        slots=await store.workers.live(tenant),
        keyless=context.keyring.keyless,
        url=f"{'https' if is_behind_tls(request) else 'http'}://{request.headers.get('host', 'localhost')}",
    )


@router.get("/jobs/{id}")
async def show_job(request: Request, id: str) -> Response:
    context, tenant = caller(request)
    record = await context.store.jobs.read(tenant, id)
    log = await read_log(context.store.bucket, tenant, record)
    return render(request, "job.html", view=JobView(record), job=record, log=log, rows=rows)


@router.get("/jobs/{id}/log")
async def show_log(request: Request, id: str) -> Response:
    """A page, since plain text in a tab could not be cleared on signing out."""
    context, tenant = caller(request)
    record = await context.store.jobs.read(tenant, id)
    log = await read_log(context.store.bucket, tenant, record, WHOLE_LOG_BYTES)
    return render(request, "log.html", job=record, log=log)


@router.post("/jobs/{id}/cancel")
async def cancel_job(request: Request, id: str) -> Response:
    context, tenant = caller(request)
    record = await context.store.jobs.cancel(tenant, id)
    return RedirectResponse(f"/jobs/{record.id}", 303)
