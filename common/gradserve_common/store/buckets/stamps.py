"""A file's stamp changes whenever the file is written to, so what was learned about it holds while the stamp does."""

import asyncio
import errno
import hashlib
import os
import time
from collections.abc import Callable
from typing import BinaryIO, NamedTuple, Protocol

import xxhash

SMALL_BYTES = 16 * 2**10  # hashed at every use, which costs about as much as opening the file
AT_ONCE_BYTES = 2**18  # up to here, a thread would take longer than the hash
READ_BYTES, THREAD_BYTES = 2**18, 2**24
TRUST_SECONDS = 24 * 3600  # a failing disk changes no stamp
MAX_REMEMBERED = 100_000


class Corrupt(FileNotFoundError):
    """A file does not have the digest that it should."""


class Stamp(NamedTuple):
    size: int
    version: str
    changed_ns: int  # on a disk the ctime, which no program can set back


def stamp_of(file: int | str) -> Stamp:
    status = os.stat(file)  # noqa: PTH116
    return Stamp(status.st_size, f"{status.st_ino} {status.st_mtime_ns}", status.st_ctime_ns)


class Stamps:
    """The files of which one thing is known, such as that they are sound."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Stamp, float]] = {}

    def add(self, name: str, stamp: Stamp) -> None:
        if len(self._known) >= MAX_REMEMBERED:
            self._known = dict(list(self._known.items())[MAX_REMEMBERED // 2 :])
        self._known[name] = stamp, time.monotonic() + TRUST_SECONDS

    def has(self, name: str, stamp: Stamp) -> bool:
        known, until = self._known.get(name, (None, 0))
        return known == stamp and time.monotonic() < until

    def discard(self, name: str) -> None:
        self._known.pop(name, None)


async def feed(update: Callable[[bytes], object], descriptor: int, size: int) -> None:
    """Pass a file's bytes to a hash. Its position, which a sandbox may share, stays."""

    def read(start: int) -> None:
        for at in range(start, min(start + THREAD_BYTES, size), READ_BYTES):
            update(os.pread(descriptor, min(READ_BYTES, size - at), at))

    if size <= AT_ONCE_BYTES:
        update(os.pread(descriptor, size, 0))
        return
    for start in range(0, size, THREAD_BYTES):
        await asyncio.to_thread(read, start)


class Hash(Protocol):
    def update(self, piece: bytes, /) -> None: ...

    def hexdigest(self) -> str: ...


def hash_for(digest: str) -> Hash:
    """A new one, of the function that a blob's or a result's digest names."""
    return hashlib.sha256() if digest.startswith("sha256:") else xxhash.xxh3_128()


def is_digest_of(whole: Hash, digest: str) -> bool:
    return whole.hexdigest() == digest.partition(":")[2]


async def has_digest(file: BinaryIO, size: int, digest: str) -> bool:
    whole = hash_for(digest)
    try:
        await feed(whole.update, file.fileno(), size)
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG):  # a bad sector, or a file system's own checksum
            raise
        return False
    return is_digest_of(whole, digest)
