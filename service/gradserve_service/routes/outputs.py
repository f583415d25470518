"""What a job leaves: its result, its plot and what it printed."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from gradserve_common.plots.layouts import LayoutName
from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.plots import WHICH_HAVE_PLOTS, PlotData
from gradserve_common.protocol.records import JobRecord
from gradserve_common.store.blobs.results import Results
from gradserve_common.store.buckets.bucket import log_key
from gradserve_service.context import caller
from gradserve_service.limits import enforce
from gradserve_service.plots import SVG_HEADERS, as_svg, plot_in
from gradserve_service.queries import allow_only
from gradserve_service.result_json import to_json

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

CHECKED_FOR_PLOT_BYTES = 2**30  # a larger result is not read to its end for the sake of its header
SVG = "image/svg+xml"


@router.get("/{id}/result", responses={200: {"content": {"application/octet-stream": {}}}})
async def read_result(request: Request, id: str, format: Literal["safetensors", "json"] = "safetensors") -> Response:
    """The job's arrays, under names like `hvp/fc.weight`."""
    allow_only(request, "format")
    context, tenant = caller(request)
    record = await context.store.jobs.read(tenant, id)
    _require_success(record, "result")
    if format == "json":
        excess = "format: JSON is for small results, and this one has more than {:,} bytes"
        enforce(context.settings, "max_job_bytes", record.result_bytes, excess, "Ask for safetensors")
        pieces = await _result(context.store.results, tenant, record, check_first=True)
        content = b"".join([piece async for piece in pieces])
        return Response(await asyncio.to_thread(to_json, content), media_type="application/json")
    headers = {
        "Content-Length": str(record.result_bytes),
        "Content-Disposition": f'attachment; filename="{record.id}.safetensors"',
    }
    pieces = await _result(context.store.results, tenant, record)
    return StreamingResponse(pieces, headers=headers, media_type="application/octet-stream")


@router.post("/{id}/result/release", status_code=204)
async def release_result(request: Request, id: str) -> None:
    """Say that you have the result, so that it may be evicted. One that is tagged or for later jobs is kept."""
    context, tenant = caller(request)
    _require_success(await context.store.jobs.read(tenant, id), "result")
    await context.store.blobs.room.trim(tenant, downloaded=id)


@router.get("/{id}/plot.svg", response_class=Response, responses={200: {"content": {SVG: {}}}})
async def read_plot(request: Request, id: str, layout: LayoutName = "wide") -> Response:
    """The job's plot, if its record says `has_plot`. The `narrow` one is for a phone."""
    return Response(await as_svg(await read_plot_data(request, id), layout), headers=SVG_HEADERS, media_type=SVG)


@router.get("/{id}/plot.json")
async def read_plot_data(request: Request, id: str) -> PlotData:
    """The numbers and labels that the plot is drawn from."""
    context, tenant = caller(request)
    record = await context.store.jobs.read(tenant, id)
    _require_success(record, "plot")
    if not record.has_plot:
        raise Refusal("not_found", f"Job {id} has no plot. {WHICH_HAVE_PLOTS}")
    check_first = record.result_bytes <= CHECKED_FOR_PLOT_BYTES
    return await plot_in(await _result(context.store.results, tenant, record, check_first=check_first), record)


@router.get("/{id}/logs", response_class=PlainTextResponse)
async def read_logs(request: Request, id: str) -> Response:
    """The end of what the job's latest attempt has printed."""
    context, tenant = caller(request)
    record = await context.store.jobs.read(tenant, id)
    headers = {"X-Content-Type-Options": "nosniff"}
    with suppress(FileNotFoundError):
        pieces = await context.store.bucket.stream(log_key(tenant, id, record.attempts), None)
        return StreamingResponse(_as_text(pieces), headers=headers, media_type="text/plain")
    return PlainTextResponse("", headers=headers)


def _require_success(record: JobRecord, wanted: str) -> None:
    if record.status != "succeeded":
        advice = "Its record says why." if record.ended else "Wait for it with `Prefer: wait=60` on its record."
        raise Refusal("conflict", f"Job {record.id} has no {wanted}: its status is {record.status}. {advice}")
    if record.result_evicted and record.parent:
        raise Refusal(
            "result_evicted",
            f"Job {record.id} is a share of job {record.parent}, which has no more need of its result. Ask for the "
            f"result of job {record.parent}.",
        )
    if record.result_evicted:
        raise Refusal(
            "result_evicted",
            f"The result of job {record.id} was downloaded by the call that sent it, and has since been evicted from "
            "the cache. Run the job again. To keep a result on the service, tag its job or send it with `submit`.",
        )


async def _result(
    results: Results, tenant: str, record: JobRecord, *, check_first: bool = False
) -> AsyncGenerator[bytes]:
    with suppress(FileNotFoundError):
        return await results.stream(tenant, record, check_first=check_first)
    message = f"The result of job {record.id} is no longer whole in the blob storage: it is damaged or gone."
    raise Refusal("not_found", f"{message} Run it again.")


async def _as_text(pieces: AsyncIterator[bytes]) -> AsyncIterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    async for piece in pieces:
        yield decoder.decode(piece)
    yield decoder.decode(b"", final=True)
