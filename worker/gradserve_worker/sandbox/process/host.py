"""What a job sees of the world: the supervisor, at the other end of a socket."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gradserve_common.protocol.files import File
from gradserve_worker.messages import (
    Advanced,
    CloseDraft,
    Code,
    Done,
    Open,
    OpenDraft,
    Opened,
    OpenResult,
    OpenState,
    OwnCode,
    Vectors,
    frame,
    receive,
)
from gradserve_worker.sandbox.faults.sendable import framed, printable

MAX_CODE_CHARACTERS = 2**20


class SupervisorHost:
    def __init__(self, supervisor: socket.socket, scratch: Path, on_progress: Callable[[], None]) -> None:
        self._supervisor, self._on_progress = supervisor, on_progress
        self.has_own_code = False
        self.scratch = scratch
        self.code: dict[str, Code] = {}
        self.warnings: dict[str, str] = {}
        self._ahead: dict[str, int] = {}
        self._last_step = b""

    @contextmanager
    def serving(self, blobs: list[str], descriptors: list[int]) -> Iterator[None]:
        """One job, and the blobs that came with it."""
        self._ahead = dict(zip(blobs, descriptors, strict=True))
        try:
            yield
        finally:
            for descriptor in self._ahead.values():
                os.close(descriptor)

    def open(self, file: File) -> BinaryIO:
        descriptor = self._ahead.pop(str(file.blob), None)
        if descriptor is None:
            self._supervisor.sendall(frame(Open(blob=str(file.blob))))
            _, (descriptor,) = receive(self._supervisor)
        return os.fdopen(descriptor, "rb")

    def open_result(self, job_id: str) -> tuple[BinaryIO, str]:
        self._supervisor.sendall(frame(OpenResult(job=job_id)))
        opened, (descriptor,) = receive(self._supervisor)
        assert isinstance(opened, Opened)
        return os.fdopen(descriptor, "rb"), str(opened.kind)

    def open_state(self, *, of_parent: bool) -> BinaryIO | None:
        self._supervisor.sendall(frame(OpenState(of_parent=of_parent)))
        _, descriptors = receive(self._supervisor)
        return os.fdopen(descriptors[0], "rb") if descriptors else None

    def open_draft(self, *, must: bool) -> BinaryIO | None:
        self._supervisor.sendall(frame(OpenDraft(must=must)))
        _, descriptors = receive(self._supervisor)
        return os.fdopen(descriptors[0], "wb") if descriptors else None

    def close_draft(self, *, is_whole: bool, is_last: bool) -> None:
        self._supervisor.sendall(frame(CloseDraft(is_whole=is_whole, is_last=is_last)))

    @contextmanager
    def peek(self, file: File) -> Iterator[BinaryIO]:
        """As `open`, and the job can then open it without asking again."""
        with self.open(file) as stream:
            kept = self._ahead[str(file.blob)] = os.dup(stream.fileno())
            try:
                yield stream
            finally:
                stream.close()
                os.lseek(kept, 0, os.SEEK_SET)

    def declare_own_code(self) -> None:
        if not self.has_own_code:
            self.has_own_code = True
            self._supervisor.sendall(frame(OwnCode()))

    def progress(self, done: int, total: int, unit: str) -> None:
        if done:
            self._on_progress()
        step = frame(Advanced(done=done, total=total, unit=unit))
        self._last_step = step if done == total else b""  # it goes with the answer, to wake the supervisor once
        if done != total:
            self._supervisor.sendall(step)

    def declare_vectors(self, vectors: Vectors) -> None:
        self._supervisor.sendall(frame(vectors))

    def declare_code(self, filename: str, text: str) -> None:
        self.declare_own_code()
        known = self.code.get(filename)
        if known is None or known.text != text:
            path = Path(filename)
            name = (
                str(Path(*path.relative_to(self.scratch).parts[1:])) if path.is_relative_to(self.scratch) else filename
            )
            self.code[filename] = Code(path=filename, name=name, text=printable(text, MAX_CODE_CHARACTERS))
            self._supervisor.sendall(frame(self.code[filename]))

    def finish(self, done: Done) -> None:
        self._supervisor.sendall(self._last_step + framed(done))
        self._last_step = b""
