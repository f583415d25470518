"""Keeps a cache's folder within its bound, whatever number of processes use it and however they end.

Whoever uses a file holds a shared lock on it, which the kernel lifts when they go. `usage` holds a running total
that is never too low, so the folder is walked only when it may be full. Everything here blocks.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gradserve_common.store.buckets.bucket import LAYOUT
from gradserve_common.store.errors import BucketFull

PARTIAL = ".part"
BLOCK_BYTES = 4096
LOCK_SECONDS, LOCK_POLL_SECONDS = 3, 0.001
REFILL = 0.9  # of the bound: evicting stops here, so that the next few files need no walk
# What is only cached leaves this much of the disk to results and to other programs.
HEADROOM_SHARE, MAX_HEADROOM_BYTES = 0.05, 4 * 2**30


class Place(NamedTuple):
    """An empty file with its disk space. One with no `path` is not kept: it goes when its last reader does."""

    writer: BinaryIO
    reader: BinaryIO
    path: Path | None


class CacheRoom:
    def __init__(self, folder: Path, bound: int, min_free_bytes: int) -> None:
        self._folder, self._bound, self._min_free_bytes = folder, bound, min_free_bytes

    def reserve(self, path: Path, size: int, *, keep: bool) -> Place | None:
        """A place for what is to become `path`. None if another has it already, or is fetching it."""
        private = path.with_suffix(f".{os.urandom(8).hex()}{PARTIAL}")
        partial = path.with_suffix(PARTIAL) if keep else private
        with self._locked() as usage:
            if usage is None:  # what is not kept need not be counted
                self._check_fit(size)
                return _create(private, size, keep=False)
            if keep and (path.exists() or not _remove_unless_held(partial)):
                return None
            needed, written = _on_disk(size), usage.read()
            total = int(written) if written.isdigit() else None
            keep = keep and needed <= self._bound
            growth = needed if keep else 0
            if total is None or total + growth > self._bound or self._spare() < needed + self._headroom():
                total = self._evict(min(self._bound - growth, int(self._bound * REFILL)), needed)
                _write(usage, total)
            spare = self._check_fit(size)
            keep = keep and total + needed <= self._bound and spare >= needed + self._headroom()
            _write(usage, total + needed if keep else total)
            return _create(partial, size, keep)

    def tidy(self) -> None:
        """Remove what the dead left half written, what is over the bound, and what crowds the disk."""
        with self._locked() as usage:
            if usage is not None:
                _write(usage, self._evict(self._bound, 0))

    def _check_fit(self, size: int) -> int:
        """The disk's spare bytes, if they are enough."""
        if (spare := self._spare()) < _on_disk(size):
            raise BucketFull(
                f"a file of {size:,} bytes does not fit the worker's disk, where {max(spare, 0):,} can be had "
                "(GRADSERVE_CACHE_DIR, GRADSERVE_MIN_FREE_BYTES)"
            )
        return spare

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO | None]:
        """None if another holds the lock for too long, as a worker that is frozen would for ever."""
        for folder in (self._folder.parent, self._folder, self._folder / LAYOUT):  # the first may be the data folder
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with os.fdopen(os.open(self._folder / LAYOUT / ".usage", os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as usage:
            yield usage if _lock_soon(usage) else None

    def _evict(self, target: int, needed: int) -> int:
        """The bytes that stay. The least recently used go first, and none that is in use."""
        files = {}
        for path in (self._folder / LAYOUT).glob(f"*/cached/{'[0-9a-f]' * 64}*"):
            if path.suffix == PARTIAL:
                _remove_unless_held(path)
            for name in (path, path.with_suffix("")):  # it may be getting its real name just now
                with suppress(FileNotFoundError):
                    status = name.stat()
                    files[status.st_ino] = _last_use(name, status), _on_disk(status.st_size), name
                    break
        total, free = sum(size for _, size, _ in files.values()), needed + self._headroom()
        for _, size, path in sorted(files.values()):
            if total <= target and self._spare() >= free:
                break
            if path.suffix != PARTIAL and _remove_unless_held(path):
                _mark_of(path).unlink(missing_ok=True)
                total -= size
        return total

    def _spare(self) -> int:
        disk = os.statvfs(self._folder)
        return disk.f_bavail * disk.f_frsize - self._min_free_bytes

    def _headroom(self) -> int:
        disk = os.statvfs(self._folder)
        return min(int(disk.f_blocks * disk.f_frsize * HEADROOM_SHARE), MAX_HEADROOM_BYTES)


def _lock_soon(file: BinaryIO) -> bool:
    for _ in range(round(LOCK_SECONDS / LOCK_POLL_SECONDS)):
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(LOCK_POLL_SECONDS)
    return False


def open_held(path: Path) -> BinaryIO:
    """Read-only. It is not evicted while this descriptor, a copy or a mapping of it is left in any process."""
    file = path.open("rb", buffering=0)
    with suppress(BlockingIOError):  # it is being evicted, which does not stop us from reading it
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return file


def note_use(path: Path) -> None:
    """On an empty file beside it, since setting the file's own times would change its stamp."""
    mark, times = _mark_of(path), (time.time_ns(),) * 2
    with suppress(OSError):  # then it only goes sooner
        try:
            os.utime(mark, ns=times)
        except FileNotFoundError:
            mark.parent.mkdir(exist_ok=True)
            mark.touch()
            os.utime(mark, ns=times)


def _mark_of(path: Path) -> Path:
    return path.parent.with_name("used") / path.name


def _last_use(path: Path, status: os.stat_result) -> int:
    with suppress(FileNotFoundError):
        return _mark_of(path).stat().st_mtime_ns
    return status.st_atime_ns


def _create(path: Path, size: int, keep: bool) -> Place:
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = path.open("xb")
    try:
        if size:
            os.posix_fallocate(writer.fileno(), 0, size)
        reader = open_held(path)
    except OSError:
        writer.close()
        path.unlink()
        raise
    if not keep:
        path.unlink()
    return Place(writer, reader, path if keep else None)


def _remove_unless_held(path: Path) -> bool:
    try:
        with suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except BlockingIOError:
        return False
    return True


def _write(usage: BinaryIO, total: int) -> None:
    os.pwrite(usage.fileno(), b"%020d" % total, 0)


def _on_disk(size: int) -> int:
    return max(-(-size // BLOCK_BYTES), 1) * BLOCK_BYTES
