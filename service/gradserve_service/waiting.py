"""`Prefer: wait=N`, and `Prefer: result`, which saves a small job its second request."""

import base64
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from fastapi import Request, Response
from starlette.background import BackgroundTask

from gradserve_common.protocol.records import JobRecord, JobReply
from gradserve_common.store.errors import BucketDown
from gradserve_common.store.queue.changes import Watch
from gradserve_service.context import caller
from gradserve_service.retention import note_download, retention

SMALL_RESULT_BYTES = 128 * 1024
BETWEEN_COMMAS = re.compile(r'(?:[^,"]|"(?:[^"\\]|\\.)*+"?)++')  # a quoted string may hold one
SECONDS = re.compile(r"\d+(\.\d+)?", re.ASCII)


@dataclass(frozen=True)
class Preferences:
    wait: float
    result: bool
    volatile: bool


def preferences(request: Request) -> Preferences:
    """As RFC 7240 says, the first of a name counts, and one that is not understood is ignored."""
    wishes: dict[str, str] = {}
    for line in request.headers.getlist("prefer"):
        for wish in BETWEEN_COMMAS.findall(line):
            name, _, value = wish.partition(";")[0].partition("=")
            wishes.setdefault(name.strip().lower(), value.strip(' \t"'))
    wait = float(wishes["wait"]) if SECONDS.fullmatch(wishes.get("wait", "")) else 0
    return Preferences(
        min(wait, caller(request)[0].settings.max_wait_seconds), "result" in wishes, "volatile" in wishes
    )


async def wait_for_end(request: Request, record: JobRecord, watch: Watch, seconds: float) -> JobRecord:
    """The record when the job ends or the time is up. `watch` began before `record` was read."""
    context, tenant = caller(request)
    deadline = time.monotonic() + seconds
    while not record.ended and (left := deadline - time.monotonic()) > 0:
        await watch.changed(left)
        record = watch.ending or await context.store.jobs.read(tenant, record.id)
        if not record.ended and await request.is_disconnected():
            break
    return record


async def reply(request: Request, record: JobRecord, wishes: Preferences, status: int = 200) -> Response:
    if wishes.result and record.status == "succeeded" and record.result_bytes <= SMALL_RESULT_BYTES:
        context, tenant = caller(request)
        with suppress(FileNotFoundError, BucketDown):  # asking for the result itself says what is wrong
            content = await context.store.results.read(tenant, record)
            record = JobReply(**record.__dict__, result=base64.b64encode(content).decode())
    response = Response(record.model_dump_json(), status, {"Vary": "Prefer"}, "application/json")
    if isinstance(record, JobReply) and retention(request) == "cache":
        response.background = BackgroundTask(note_download, request, record.id)
    return response
