"""A job as the SDK holds it, from the call that made it to the service."""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import httpx

from gradserve._request.batches import Sent
from gradserve._request.files import FileEntry, Files
from gradserve._request.payloads import SMALL_BYTES, Payload, Spool
from gradserve_common.protocol.records import Retention

MAX_PARTS, MAX_BYTES_IN_PARTS = 64, 4 * 2**20


@dataclass(frozen=True)
class JobRequest:
    """`content` is the job's JSON, with a `FileEntry` for each file. It shares nothing that the caller may change."""

    kind: str
    content: Mapping[str, Any]
    payloads: Mapping[str, Payload]  # by digest
    model_tensors: Sequence[Any] = ()  # all that travel with a module, wherever it or its code holds them
    already_sent: frozenset[str] = field(default_factory=frozenset)
    retention: Retention = "cache"  # its caller waits, and can send any file again
    sweep: str | None = None  # the header that says which sweep it belongs to

    def joined(self, other: "JobRequest") -> Self:
        """A job of the other's kind, with the fields of both."""
        content, payloads = {**self.content, **other.content}, {**self.payloads, **other.payloads}
        return replace(self, kind=other.kind, content=content, payloads=payloads, model_tensors=())

    def with_data(self, data: Sequence[Sent]) -> Self:
        files = Files()
        content = {"data": [files.add(*batch) for batch in data]}
        return self.joined(JobRequest(self.kind, content, files.payloads))

    def with_tensors_copied(self) -> Self:
        """Large tensors are otherwise read from the caller's own memory when they are sent."""
        spool = Spool()
        return replace(self, payloads={digest: spool.copy_of(payload) for digest, payload in self.payloads.items()})

    def kept(self) -> Self:
        """For a caller who may not have the files when they are next needed."""
        return replace(self, retention="keep")

    def body(self, known: Container[str]) -> tuple[str, bytes]:
        """The content type and the content. Small files are parts of it, unless they are `known` to the service."""
        parts: dict[str, bytes] = {}
        room = MAX_BYTES_IN_PARTS

        def place(file: FileEntry) -> dict[str, object]:
            nonlocal room
            payload = self.payloads[file.digest]
            is_there = file.is_uploaded or file.digest in known or file.digest in self.already_sent
            if is_there or payload.size > min(SMALL_BYTES, room) or len(parts) == MAX_PARTS:
                return file.labels | {"blob": file.digest}
            name = str(len(parts))
            parts[name] = b"".join(payload.pieces())
            room -= payload.size
            return file.labels | {"part": name}

        job = json.dumps({"kind": self.kind, **self.content}, default=place, separators=(",", ":")).encode()
        if not parts:
            return "application/json", job
        form = httpx.Request("POST", "", files={name: (None, part) for name, part in {"job": job, **parts}.items()})
        return form.headers["Content-Type"], form.read()
