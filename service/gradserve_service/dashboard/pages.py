"""The list of jobs with the queue and the workers, one job's page, and a sweep's."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from gradserve_common.plots.layouts import LayoutName
from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.plots import MAX_POINTS
from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.registry import KINDS
from gradserve_common.store.database import Database
from gradserve_common.store.queue.listing import STATUSES, listing
from gradserve_service.context import caller
from gradserve_service.dashboard.addresses import list_address
from gradserve_service.dashboard.job_view import JobView, rows
from gradserve_service.dashboard.list_view import SweepView, filters_of, misspelt, status_filter
from gradserve_service.dashboard.log_view import WHOLE_LOG_BYTES, read_log
from gradserve_service.dashboard.previews import read_previews
from gradserve_service.dashboard.rendering import PICTURE, render
from gradserve_service.dashboard.request_view import read_request
from gradserve_service.dashboard.signing_in import own_address
from gradserve_service.dashboard.sweep_curve import curve_of
from gradserve_service.dashboard.why_queued import WhyQueued
from gradserve_service.plots import as_svg

PAGE_JOBS = 25
Word = Annotated[str, Query(max_length=200)]
Cursor = Annotated[str, Query(pattern=r"^[0-9]{0,15}$")]

router = APIRouter()


@router.get("/")
async def show_jobs(
    request: Request, status: Word = "", kind: Word = "", tag: Word = "", cursor: Cursor = ""
) -> Response:
    context, tenant = caller(request)
    store = context.store
    filters = await filters_of(store.database, tenant, status, kind, tag)
    page = await listing(store.database, tenant, filters, PAGE_JOBS, cursor)
    return render(
        request,
        "jobs.html",
        page=page,
        why=await WhyQueued.read(store.database, tenant, (entry.record for entry in page.entries)),
        filters=filters,
        misspelt=misspelt(request.query_params),
        choices={"status": STATUSES, "kind": sorted({*KINDS, filters.get("kind", "")} - {""})},
        queue=await store.metrics.queue(tenant),
        slots=await store.workers.live(tenant),
        keyless=context.keyring.keyless,
        url=own_address(request),
    )


@router.get("/jobs")
@router.get("/jobs/")
async def lead_to_jobs(request: Request) -> Response:
    return RedirectResponse(list_address(request.query_params), 303)


@router.get("/jobs/{id}")
async def show_job(request: Request, id: str, status: Word = "", cursor: Cursor = "") -> Response:
    """`status` and `cursor` are for the list of its shares."""
    context, tenant = caller(request)
    store, filters = context.store, status_filter(status)
    record = await store.jobs.read(tenant, id)
    shares = await listing(store.database, tenant, filters, PAGE_JOBS, cursor, parts_of=record.id)
    why = await WhyQueued.read(store.database, tenant, [record, *(entry.record for entry in shares.entries)])
    log, asked, previews = await asyncio.gather(  # together, since each may wait for storage that is away
        read_log(store.bucket, tenant, record),
        read_request(store.jobs, tenant, record),
        read_previews(store.results, tenant, record),
    )
    shown = {"log": log, "asked": asked, "previews": previews, "shares": shares, "filters": filters, "why": why}
    return render(request, "job.html", view=JobView(record), job=record, rows=rows, **shown)


@router.get("/sweeps/{id}")
async def show_sweep(request: Request, id: str, status: Word = "", cursor: Cursor = "") -> Response:
    context, tenant = caller(request)
    store, filters = context.store, status_filter(status)
    first, sweep = await _read_sweep(store.database, tenant, id)
    page = await listing(store.database, tenant, filters, PAGE_JOBS, cursor, parts_of=id)
    succeeded = await listing(store.database, tenant, {"status": "succeeded"}, PAGE_JOBS, parts_of=id)
    return render(
        request,
        "sweep.html",
        first=first,
        sweep=sweep,
        has_curve=sweep.total <= MAX_POINTS and curve_of(entry.record for entry in succeeded.entries) is not None,
        page=page,
        filters=filters,
        why=await WhyQueued.read(store.database, tenant, (entry.record for entry in page.entries)),
        asked=await read_request(store.jobs, tenant, first),
    )


@router.get("/sweeps/{id}/plot.svg")
async def draw_sweep(request: Request, id: str, layout: LayoutName = "wide") -> Response:
    context, tenant = caller(request)
    await _read_sweep(context.store.database, tenant, id)
    jobs = await listing(context.store.database, tenant, {}, MAX_POINTS, parts_of=id)
    if (curve := curve_of(entry.record for entry in jobs.entries)) is None:
        raise Refusal("not_found", f"No job of sweep {id} has a value to draw. The SDK's `plot` can draw arrays too.")
    return Response(await as_svg(curve, layout), headers=PICTURE, media_type="image/svg+xml")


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


@router.post("/sweeps/{id}/cancel")
async def cancel_sweep(request: Request, id: str) -> Response:
    """The queued jobs go first, or a slot that was freed would start one."""
    context, tenant = caller(request)
    store = context.store
    await _read_sweep(store.database, tenant, id)
    for status in ("queued", "running"):
        cursor: str | None = ""
        while cursor is not None:
            page = await listing(store.database, tenant, {"status": status}, PAGE_JOBS, cursor, parts_of=id)
            for entry in page.entries:
                with suppress(Refusal):  # it has ended and been deleted meanwhile
                    await store.jobs.cancel(tenant, entry.record.id)
            cursor = page.next_cursor
    return RedirectResponse(f"/sweeps/{id}", 303)


async def _read_sweep(database: Database, tenant: str, id: str) -> tuple[JobRecord, SweepView]:
    """With its oldest job."""
    oldest = await listing(database, tenant, {}, 1, parts_of=id) if id.isalnum() else None
    if oldest and oldest.entries and oldest.parts:
        first = oldest.entries[0].record
        if first.sweep and first.sweep.id == id:
            return first, SweepView(oldest.parts, first.sweep.total)
    raise Refusal("not_found", f"There is no sweep {id!r}. Its jobs may have been deleted.")
