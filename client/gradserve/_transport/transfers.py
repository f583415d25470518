"""Blobs on their way up, and results on their way down."""

import mmap
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import BinaryIO

from gradserve._request.inputs import Uploaded
from gradserve._request.payloads import Payload
from gradserve._results.writing import adding_record
from gradserve._transport.api import Api, Flow, job_path, parse
from gradserve._transport.progress import byte_meter
from gradserve.errors import RequestError
from gradserve_common.protocol.files import DIGEST_PATTERN
from gradserve_common.protocol.records import RETENTION_HEADER, BlobInfo, JobRecord, Retention


def upload(api: Api, payloads: Iterable[Payload], retention: Retention = "keep") -> Flow[None]:
    missing = []
    for payload in {payload.digest: payload for payload in payloads}.values():
        try:
            yield from api.call("HEAD", f"/v1/blobs/{payload.digest}", headers={RETENTION_HEADER: retention})
        except RequestError:  # if it is more than a missing blob, the upload's refusal has the words for it
            missing.append(payload)
    yield from send(api, missing, retention)


def delete_blobs(api: Api, blobs: Uploaded | str) -> Flow[None]:
    """Those that are already gone are passed over, so that it can be repeated."""
    if not isinstance(blobs, Uploaded) and not (isinstance(blobs, str) and re.fullmatch(DIGEST_PATTERN, blobs)):
        raise RequestError(f"Expected what upload() returned, or a digest such as 'sha256:…', not {blobs!r:.80}.")
    for digest in [blobs] if isinstance(blobs, str) else dict.fromkeys(payload.digest for payload in blobs.payloads):
        try:
            yield from api.call("DELETE", f"/v1/blobs/{digest}")
        except RequestError as refusal:
            if refusal.code != "not_found":
                raise


def memory_for(size: int) -> mmap.mmap:
    """For a result, whose tensors will share it."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def download(api: Api, record: JobRecord, file: BinaryIO | mmap.mmap, *, with_record: bool = False) -> Flow[None]:
    with byte_meter("Downloading", record.result_bytes, shown=api.shows_transfers) as meter:

        def write(piece: bytes) -> None:
            file.write(piece)
            meter.reach(min(file.tell(), record.result_bytes))

        def from_start() -> Callable[[bytes], object]:
            file.seek(0)
            return adding_record(record, write) if with_record else write

        yield from api.call("GET", job_path(record.id, "/result"), open_sink=from_start)


def send(api: Api, payloads: Sequence[Payload], retention: Retention) -> Flow[None]:
    with byte_meter("Uploading", sum(payload.size for payload in payloads), shown=api.shows_transfers) as meter:

        def metered(payload: Payload, done: int) -> Iterator[bytes]:
            for piece in payload.pieces():
                yield piece
                done += len(piece)
                meter.reach(done)

        for payload, done in zip(payloads, accumulate((payload.size for payload in payloads), initial=0), strict=False):
            headers = {"Content-Type": "application/octet-stream", "Content-Length": str(payload.size)}
            headers[RETENTION_HEADER] = retention
            reply = yield from api.call("POST", "/v1/blobs", headers=headers, body=partial(metered, payload, done))
            if parse(BlobInfo, reply).blob != payload.digest:
                raise payload.changed()
