"""The SDK's conversations with the service."""

import base64
import mmap
import os
import time
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

from pydantic import RootModel

from gradserve._request.request import JobRequest
from gradserve._results import RESULT_TYPES
from gradserve._results.base import Result
from gradserve._results.writing import whole_or_absent
from gradserve._transport.api import Api, Flow, job_path, parse
from gradserve._transport.transfers import download, memory_for, send, upload
from gradserve.errors import Canceled, GradserveError, RequestError, Unreachable, job_error
from gradserve_common.plots.drawing import draw
from gradserve_common.protocol.plots import read_plot
from gradserve_common.protocol.records import (
    RETENTION_HEADER,
    SWEEP_HEADER,
    JobPage,
    JobRecord,
    JobReply,
    WorkerInfo,
    WorkerList,
)
from gradserve_common.protocol.registry import stays_on_service

T = TypeVar("T")

FIRST_WAIT_SECONDS = 5  # short, so that a job with no worker is told so soon
WAIT_SECONDS = 30
WATCHED_SECONDS = 0.5
CANCEL_SECONDS = 3
UPLOAD_ROUNDS = 3
PAGE = 200


def submit(api: Api, request: JobRequest, wait: float = 0) -> Flow[JobReply]:
    """Name every large file by its digest, and upload only those that the service says it lacks."""
    content_type, body = request.body(api.recently_sent)
    headers = {"Content-Type": content_type, "Idempotency-Key": os.urandom(16).hex()}
    headers[RETENTION_HEADER] = request.retention
    if request.sweep is not None:
        headers[SWEEP_HEADER] = request.sweep
    wishes = {"Prefer": f"wait={wait}, result"} if wait else {}
    rounds = 0
    while True:
        try:
            reply = yield from api.call("POST", "/v1/jobs", headers=headers | wishes, body=body, wait=wait)
            api.recently_sent = frozenset(request.payloads)
            return parse(JobReply, reply)
        except RequestError as refusal:
            rounds += 1
            if refusal.code != "blob_missing" or rounds > UPLOAD_ROUNDS:
                raise
            missing = refusal.details["blobs"]
        except (GradserveError, GeneratorExit):
            raise
        except BaseException:  # interrupted, with no id yet: the same request, sent again, names the job
            deadline = time.monotonic() + CANCEL_SECONDS
            with suppress(GradserveError, TimeoutError):
                reply = yield from api.call("POST", "/v1/jobs", headers=headers, body=body, deadline=deadline)
                yield from cancel(api, parse(JobRecord, reply).id, deadline)
            raise
        yield from send(api, [request.payloads[digest] for digest in missing], request.retention)


def run(api: Api, request: JobRequest, expected: Container[str] = ()) -> Flow[Result]:
    """Warnings with the `expected` codes are not passed on."""
    with api.bar.counting():
        try:
            return (yield from _run(api, request, expected))
        except RequestError as refusal:
            if not is_lost(refusal):
                raise
        return (yield from _run(api, request, expected))


def is_lost(refusal: RequestError) -> bool:
    """Whether a power cut or a disk has taken a job of ours, or its result."""
    return refusal.code == "not_found"


def _run(api: Api, request: JobRequest, expected: Container[str]) -> Flow[Result]:
    record, was_at_once = yield from _see_through(api, request)
    if record.error and record.error.code == "blob_missing":  # the storage lost a file, and so perhaps others
        yield from upload(api, request.payloads.values(), request.retention)
        record, was_at_once = yield from _see_through(api, request)
    api.warnings.pass_on(record, but=expected)
    is_released = was_at_once and record.result is not None  # by the answer that brought it
    result = yield from result_of(api, record)
    if request.retention == "cache" and not is_released and not stays_on_service(record.kind):
        yield from release(api, record.id)
    return result


def _see_through(api: Api, request: JobRequest) -> Flow[tuple[JobReply, bool]]:
    """The ended job, and whether one request was enough."""
    record = yield from submit(api, request, WATCHED_SECONDS if api.shows_progress else FIRST_WAIT_SECONDS)
    if record.ended:
        return record, True
    api.warnings.pass_on(record)
    return (yield from canceling_on_failure(api, [record.id], _watch(api, record.id, None, with_result=True))), False


def canceling_on_failure(api: Api, job_ids: Iterable[str], flow: Flow[T]) -> Flow[T]:
    """`job_ids` is read when the flow fails."""
    try:
        return (yield from flow)
    except (Unreachable, GeneratorExit):  # a job outlasts an outage
        raise
    except BaseException:
        deadline = time.monotonic() + CANCEL_SECONDS
        for job_id in job_ids:
            with suppress(GradserveError, TimeoutError):  # the first failure is the one to report
                yield from cancel(api, job_id, deadline)
        raise


def read(api: Api, job_id: str) -> Flow[JobRecord]:
    return parse(JobRecord, (yield from api.call("GET", job_path(job_id))))


def request_of(api: Api, job_id: str) -> Flow[dict[str, Any]]:
    return parse(RootModel[dict[str, Any]], (yield from api.call("GET", job_path(job_id, "/request")))).root


def glance(api: Api, job_id: str, seconds: float, *, with_result: bool, deadline: float = inf) -> Flow[JobReply]:
    """The record once the job has ended, or after so many seconds."""
    headers = {"Prefer": f"wait={seconds:.3f}, result" if with_result else f"wait={seconds:.3f}"}
    return parse(
        JobReply, (yield from api.call("GET", job_path(job_id), headers=headers, wait=seconds, deadline=deadline))
    )


def wait(api: Api, job_id: str, timeout: float | None, *, with_result: bool = False) -> Flow[JobReply]:
    with api.bar.counting():
        return (yield from _watch(api, job_id, timeout, with_result=with_result))


def _watch(api: Api, job_id: str, timeout: float | None, *, with_result: bool) -> Flow[JobReply]:
    deadline = inf if timeout is None else time.monotonic() + timeout
    seconds = WATCHED_SECONDS if api.shows_progress else FIRST_WAIT_SECONDS
    while True:
        seconds = max(0, min(seconds, deadline - time.monotonic()))
        record = yield from glance(api, job_id, seconds, with_result=with_result, deadline=deadline)
        if record.ended:
            return record
        if time.monotonic() >= deadline:
            notes = "".join(f" {warning}" for warning in record.warnings)
            raise TimeoutError(f"Job {job_id} is still {record.status} after {timeout:g} s, and goes on.{notes}")
        api.warnings.pass_on(record)
        if api.shows_progress:
            api.bar.show(record)
        seconds = WATCHED_SECONDS if api.shows_progress else WAIT_SECONDS


def result(api: Api, job_id: str, timeout: float | None, *, with_tensors: bool = False) -> Flow[Result]:
    record = yield from wait(api, job_id, timeout, with_result=True)
    api.warnings.pass_on(record)
    return (yield from result_of(api, record, with_tensors=with_tensors))


def save(api: Api, job_id: str, path: Path) -> Flow[None]:
    record = yield from wait(api, job_id, None)
    raise_unless_succeeded(record)
    with whole_or_absent(path) as file:
        yield from download(api, record, file, with_record=True)


def cancel(api: Api, job_id: str, deadline: float = inf) -> Flow[bool]:
    reply = yield from api.call("POST", job_path(job_id, "/cancel"), deadline=deadline)
    return parse(JobRecord, reply).status == "canceled"


def delete(api: Api, job_id: str) -> Flow[None]:
    yield from api.call("DELETE", job_path(job_id))


def release(api: Api, job_id: str) -> Flow[None]:
    """The result is here, so the service need only cache it."""
    with suppress(GradserveError, TimeoutError):  # it is then kept for longer
        yield from api.call("POST", job_path(job_id, "/result/release"), deadline=time.monotonic() + CANCEL_SECONDS)


def logs(api: Api, job_id: str) -> Flow[str]:
    return (yield from api.call("GET", job_path(job_id, "/logs"))).text


def picture(api: Api, job_id: str, format: str) -> Flow[bytes]:
    """The plot, without downloading the result. The service draws an SVG itself."""
    if format == "svg":
        return (yield from api.call("GET", job_path(job_id, "/plot.svg"))).content
    if (data := read_plot((yield from api.call("GET", job_path(job_id, "/plot.json"))).text)) is None:
        raise RequestError(f"The plot of job {job_id} is from a newer gradserve. Upgrade, or save it as .svg.")
    return draw(data, format)


def jobs(api: Api, filters: Mapping[str, str | bool | None], limit: int) -> Flow[list[JobRecord]]:
    records: list[JobRecord] = []
    cursor = None
    while len(records) < limit:
        query = {**filters, "limit": min(limit - len(records), PAGE), "cursor": cursor}
        text = urlencode({name: value for name, value in query.items() if value is not None})
        page = parse(JobPage, (yield from api.call("GET", f"/v1/jobs?{text}")))
        records += page.items
        if (cursor := page.next_cursor) is None:
            break
    return records


def workers(api: Api) -> Flow[list[WorkerInfo]]:
    return parse(WorkerList, (yield from api.call("GET", "/v1/workers"))).items


def raise_unless_succeeded(record: JobRecord) -> None:
    if record.error is not None:
        raise job_error(record.id, record.error.model_dump())
    if record.status == "canceled":
        raise Canceled(f"Job {record.id} was canceled.", job_id=record.id)


def result_of(api: Api, record: JobReply, *, with_tensors: bool = False) -> Flow[Result]:
    """The tensors of a kind that stays on the service are left there, unless they are asked for."""
    raise_unless_succeeded(record)
    if with_tensors or not stays_on_service(record.kind):
        return (yield from _downloaded(api, record))
    record.result, plot = None, None
    if record.has_plot:
        plot = (yield from api.call("GET", job_path(record.id, "/plot.json"))).text
    return RESULT_TYPES.get(record.kind, Result)(record, {}, plot)


def _downloaded(api: Api, record: JobReply) -> Flow[Result]:
    from gradserve_common.wire import tensors

    content: bytearray | mmap.mmap
    if record.result is None:
        content = memory_for(record.result_bytes)
        yield from download(api, record, content)
    else:
        content, record.result = bytearray(base64.b64decode(record.result)), None
    return RESULT_TYPES.get(record.kind, Result)(record, *tensors.decode_with_plot(content))
