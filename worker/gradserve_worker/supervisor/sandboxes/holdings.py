"""The files that a sandbox holds, measured from outside: named in its scratch folder, open, or only mapped."""

import asyncio
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from gradserve_worker.memory import MIB

BLOCK_BYTES = 4096  # the least that a file or a folder costs
FILES_AT_ONCE = 200  # before the worker's other tasks have a turn
DELETED = " (deleted)"
IN_MEMORY = ("/memfd:", "/dev/zero", "[anon_shmem:")  # the last two are shared anonymous mappings
MAPPING = re.compile(r"(\w+)-(\w+) \S+ (\w+) (\w+):(\w+) (\d+) +(.*)")
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Holdings(NamedTuple):
    scratch_mib: float = 0.0
    in_memory_mib: float = 0.0
    largest_mib: float = 0.0


class Held(NamedTuple):
    identity: tuple[int, int]  # its device and its inode
    size: int
    is_scratch: bool


async def survey(pid: int, scratch: str, *, enough_mib: float, with_mappings: bool = True) -> Holdings:
    """Each file counts once, at its full length. Past `enough_mib` the rest is left uncounted."""
    sizes: dict[tuple[int, int], int] = {}
    in_scratch = in_memory = 0
    files = chain(_unlinked(pid, scratch), _mapped(pid, scratch) if with_mappings else (), _named(scratch))
    for count, file in enumerate(files, 1):
        known = sizes.get(file.identity, 0)
        if (more := file.size - known) > 0:
            sizes[file.identity] = file.size
            if file.is_scratch:
                in_scratch += more
            else:
                in_memory += more
        if in_scratch + in_memory > enough_mib * MIB:
            break
        if count % FILES_AT_ONCE == 0:
            await asyncio.sleep(0)
    return Holdings(in_scratch / MIB, in_memory / MIB, max(sizes.values(), default=0) / MIB)


def is_in_memory(folder: str) -> bool:
    with suppress(OSError):
        return _is_memory_device(Path(folder).stat().st_dev)
    return False


@cache
def _is_memory_device(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
    return any(mount[2] == number and mount[mount.index("-") + 1] in ("tmpfs", "ramfs") for mount in mounts)


def _held(found: os.stat_result, *, is_scratch: bool = True) -> Held:
    """A hole counts, since it can be filled through a mapping at any moment. So does room reserved past the end."""
    return Held((found.st_dev, found.st_ino), max(found.st_size, 512 * found.st_blocks, BLOCK_BYTES), is_scratch)


def _is_nameless(path: str, scratch: str) -> bool:
    """And the job's own: a blob or the result may be nameless too."""
    return path.startswith(IN_MEMORY) or (path.startswith(f"{scratch}/") and path.endswith(DELETED))


def _unlinked(pid: int, scratch: str) -> Iterator[Held]:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):  # it has been closed since
                path = os.readlink(descriptor.path)  # noqa: PTH115
                if _is_nameless(path, scratch) and stat.S_ISREG((found := descriptor.stat()).st_mode):
                    yield _held(found, is_scratch=not path.startswith(IN_MEMORY))


def _mapped(pid: int, scratch: str) -> Iterator[Held]:
    """Only root may ask for the size of such a file, so it is taken to end where its mapping does."""
    with suppress(OSError):
        for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).split("\n"):
            if line.endswith((DELETED, "]")) and (found := MAPPING.match(line)) and _is_nameless(found[7], scratch):
                start, end, offset, major, minor = (int(number, 16) for number in found.groups()[:5])
                identity = os.makedev(major, minor), int(found[6])
                yield Held(identity, offset + end - start, is_scratch=not found[7].startswith(IN_MEMORY))


def _named(scratch: str) -> Iterator[Held]:
    """The job may change the tree meanwhile, to any depth. So this holds one folder open, and follows no link."""
    with suppress(OSError):
        folder = os.open(scratch, FOLDER)
        try:
            way: list[tuple[int, list[str]]] = []  # from the top: each folder's inode, and its folders still to visit
            while True:
                way.append((os.fstat(folder).st_ino, []))
                yield from _entries(folder, way[-1][1])
                while not way[-1][1] or (inner := _enter(folder, way[-1][1].pop())) is None:
                    if not way[-1][1]:
                        way.pop()
                        if not way:
                            return
                        folder = _in_place_of(folder, os.open("..", FOLDER, dir_fd=folder))
                        if os.fstat(folder).st_ino != way[-1][0]:  # it was moved
                            return
                folder = _in_place_of(folder, inner)
        finally:
            os.close(folder)


def _entries(folder: int, folders: list[str]) -> Iterator[Held]:
    """Adds to `folders` the names of those among them."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                found = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(found.st_mode):
                    folders.append(entry.name)
                yield _held(found)


def _enter(folder: int, name: str) -> int | None:
    """Even one that was made unreadable."""
    with suppress(OSError):
        handle = os.open(name, os.O_PATH | FOLDER, dir_fd=folder)
        try:
            if (mode := os.fstat(handle).st_mode) & 0o500 != 0o500:
                Path(f"/proc/self/fd/{handle}").chmod(stat.S_IMODE(mode) | 0o500)
            return os.open(".", FOLDER, dir_fd=handle)
        finally:
            os.close(handle)
    return None


def _in_place_of(old: int, new: int) -> int:
    os.close(old)
    return new
