"""From the body of `POST /v1/jobs` to a valid request that names only blobs."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from itertools import accumulate
from uuid import uuid4

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.faults import parse_request, refuse_repeated_keys
from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.files import Code, files_in
from gradserve_common.settings import MIB, Settings
from gradserve_common.store.blobs.index import Incoming
from gradserve_common.store.buckets.bucket import Bucket
from gradserve_service.limits import enforce
from gradserve_service.multipart import PartStart, read_parts

MEMORY_FOR_PARTS = 8 * MIB
PARTS_BESIDE_BATCHES = 1000
SLOW_TO_PARSE_BYTES = 64 * 1024
ALL_BUT_BRACKETS = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[^"\[\]{}]++', re.DOTALL)


class Submission:
    """Use it in a `with` block, which removes whatever was received and not stored."""

    def __init__(self, settings: Settings, bucket: Bucket) -> None:
        self.parts: dict[str, Incoming] = {}
        self._filenames: dict[str, str | None] = {}
        self._job = bytearray()
        self._settings, self._bucket = settings, bucket

    def __enter__(self) -> "Submission":
        return self

    def __exit__(self, *_: object) -> None:
        for part in self.parts.values():
            part.discard()

    async def read(self, content_type: str, body: AsyncIterator[bytes]) -> Request:
        if content_type.lower().startswith("multipart/"):
            await self._read_parts(content_type, body)
        else:
            async for piece in body:
                self._add_to_job(piece)
        if len(self._job) < SLOW_TO_PARSE_BYTES:
            request = self._request()
        else:
            request = await asyncio.to_thread(self._request)
        await self._store_inline_code(request)
        return request

    async def _store_inline_code(self, request: Request) -> None:
        """From here on it is a file like any other, so a sandbox stays warm for its digest."""
        for file in files_in(request):
            if isinstance(file, Code) and file.inline is not None:
                content, part = file.inline.encode(), Incoming(self._bucket)
                enforce(self._settings, "max_blob_bytes", len(content), "An inline source has more than {:,} bytes")
                self.parts[f"inline {uuid4()}"] = part
                await part.write(content)
                file.blob, file.inline = part.digest, None

    async def _read_parts(self, content_type: str, body: AsyncIterator[bytes]) -> None:
        part, in_memory = None, 0
        async for event in read_parts(content_type, body):
            if isinstance(event, PartStart):
                if part is not None:
                    if in_memory + len(part.buffer) > MEMORY_FOR_PARTS:
                        await part.spill()
                    in_memory += len(part.buffer)
                part = self._start_part(event)
            elif part is None:
                self._add_to_job(event)
            else:
                enforce(self._settings, "max_blob_bytes", part.size + len(event), "A part has more than {:,} bytes")
                await part.write(event)
        if "job" not in self._filenames:
            raise Refusal("invalid_request", "job: the request needs a part of this name, which holds the job's JSON.")

    def _start_part(self, start: PartStart) -> Incoming | None:
        if start.name in self._filenames:
            raise Refusal("invalid_request", f"Two parts are named {start.name!r}. Give each a name of its own.")
        self._filenames[start.name] = start.filename
        if start.name == "job":
            return None
        batches = len(self.parts) - PARTS_BESIDE_BATCHES
        enforce(self._settings, "max_batches", batches, "The request has parts for more than {:,} batches")
        return self.parts.setdefault(start.name, Incoming(self._bucket))

    def _add_to_job(self, piece: bytes) -> None:
        enforce(self._settings, "max_job_bytes", len(self._job) + len(piece), "The job's JSON has more than {:,} bytes")
        self._job += piece

    def _request(self) -> Request:
        try:
            text = self._job.decode(json.detect_encoding(self._job))
        except UnicodeError as error:
            raise Refusal("invalid_request", f"The job must be JSON text, in UTF-8: {error}.") from None
        if text.count("{") + text.count("[") > self._settings.max_job_depth:
            depths = accumulate(1 if bracket in "[{" else -1 for bracket in ALL_BUT_BRACKETS.sub("", text))
            enforce(self._settings, "max_job_depth", max(depths, default=0), "The job's JSON nests over {} levels deep")
        request = parse_request(text)
        refuse_repeated_keys(text)
        enforce(self._settings, "max_batches", len(request.data), "data: the job has more than {:,} batches")
        self._name_blobs(request)
        return request

    def _name_blobs(self, request: Request) -> None:
        unused = set(self.parts)
        for file in files_in(request):
            if file.part is None:
                continue
            if file.part not in self.parts:
                sent = ", ".join(list(self.parts)[:20]) or "none"
                raise Refusal("invalid_request", f"The job names the part {file.part!r}; the parts sent are: {sent}.")
            unused.discard(file.part)
            file.name = file.name or self._filenames[file.part]
            file.blob, file.part = self.parts[file.part].digest, None
        if unused:
            name = min(unused)
            raise Refusal(
                "invalid_request", f'The job does not use the part {name!r}. Name it as {{"part": "{name}"}}.'
            )
