"""The files that a job sends, each known by its digest and readable again, should it have to be sent again."""

import hashlib
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import xxhash

from gradserve.errors import RequestError

Pieces = Iterable[bytes | memoryview]

PIECE_BYTES = 2**20
SMALL_BYTES = 256 * 1024  # sent inside the job's own request
SPOOL_IN_MEMORY_BYTES = 16 * 2**20
REMEMBERED_DIGESTS = 50_000

# Digests by the XXH3 of the same bytes, which is over ten times as fast. Every byte is read for every job: weights
# change through `.data`, NumPy and fused optimizers with no other sign.
_digests: dict[bytes, str] = {}
_copies: "weakref.WeakValueDictionary[str, Payload]" = (
    weakref.WeakValueDictionary()
)  # by digest, while a job needs them


@dataclass(frozen=True)
class Payload:
    digest: str
    size: int
    read: Callable[[], Pieces]
    name: str | None = None
    is_live: bool = False  # it is read from the caller's own tensors
    table: Mapping[str, object] | None = field(default=None, compare=False)  # how to read it, if it is one

    def pieces(self) -> Iterator[bytes]:
        left = self.size
        for piece in self.read():
            left -= len(piece)
            if left < 0:
                break
            for start in range(0, len(piece), PIECE_BYTES):
                yield bytes(piece[start : start + PIECE_BYTES])
        if left:
            raise self.changed()

    def changed(self) -> RequestError:
        return RequestError(
            f"{self.name or 'A tensor'} changed while it was needed. Leave it as it is, and send again."
        )


def from_pieces(read: Callable[[], Pieces], name: str | None = None) -> Payload:
    """A small one is copied now. A large one is read again if it has to be sent, so it must not change till then."""
    fingerprint, size, kept = xxhash.xxh3_128(), 0, bytearray()
    for piece in read():
        fingerprint.update(piece)
        size += len(piece)
        if size <= SMALL_BYTES:
            kept += piece
    if size <= SMALL_BYTES:
        return Payload(f"sha256:{hashlib.sha256(kept).hexdigest()}", size, lambda: [bytes(kept)], name)
    return Payload(_digests.get(fingerprint.digest()) or _learn_digest(read), size, read, name, is_live=name is None)


def _learn_digest(read: Callable[[], Pieces]) -> str:
    # Both come from one reading, so that the pair is true even of content that is being changed.
    fingerprint, digest = xxhash.xxh3_128(), hashlib.sha256()
    for piece in read():
        fingerprint.update(piece)
        digest.update(piece)
    if len(_digests) >= REMEMBERED_DIGESTS:
        _digests.clear()
    learned = _digests[fingerprint.digest()] = f"sha256:{digest.hexdigest()}"
    return learned


def from_bytes(content: bytes) -> Payload:
    return from_pieces(lambda: [content])


def from_path(path: str | os.PathLike[str]) -> Payload:
    file = Path(path).expanduser().absolute()

    def read() -> Iterator[bytes]:
        try:
            with file.open("rb") as opened:
                while piece := opened.read(PIECE_BYTES):
                    yield piece
        except OSError as error:
            raise RequestError(f"Cannot read {os.fspath(path)}: {error.strerror}.") from None

    name = file.name.encode(errors="replace").decode()
    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises where `read` has words for the fault)
        return replace(Spool().add(read()), name=name)  # a pipe can be read only once
    return from_pieces(read, name)


class Spool:
    """Copies of batches, which a loader yields only once. They are in memory while few, then in one temporary file."""

    def __init__(self) -> None:
        self._file: BinaryIO = tempfile.SpooledTemporaryFile(SPOOL_IN_MEMORY_BYTES)  # type: ignore[assignment]  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, pieces: Pieces) -> Payload:
        digest, start = hashlib.sha256(), self._file.seek(0, os.SEEK_END)
        for piece in pieces:
            digest.update(piece)
            self._file.write(piece)
        end = self._file.tell()
        return Payload(f"sha256:{digest.hexdigest()}", end - start, lambda: self._read(start, end))

    def copy_of(self, payload: Payload) -> Payload:
        """One that stays as it is now. Calls that are made with the same weights share it."""
        if not payload.is_live:
            return payload
        if (copy := _copies.get(payload.digest)) is None:
            start = self._file.seek(0, os.SEEK_END)
            for piece in payload.read():
                self._file.write(piece)
            read = partial(self._read, start, start + payload.size)
            copy = _copies[payload.digest] = Payload(payload.digest, payload.size, read)
        return copy

    def _read(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, PIECE_BYTES):
            with self._lock:
                self._file.seek(offset)
                piece = self._file.read(min(PIECE_BYTES, end - offset))
            yield piece
