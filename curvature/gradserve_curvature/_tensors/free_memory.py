"""How much memory a device has, and how much more this process may take."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch

ASSUMED = 2 << 30  # where the system does not say


class _CgroupFiles(NamedTuple):
    top: str
    limit: str
    used: str
    page_cache: tuple[str, ...]  # in memory.stat. Not `file` or `cache`, which count tmpfs too.


_V1 = _CgroupFiles(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _CgroupFiles("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))


def total_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    with suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min([machine, *(limit for limit, _ in _cgroups(Path("/")))])
    return None


def free_memory(device: torch.device, root: Path = Path("/")) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    left = [limit - used for limit, used in _cgroups(root)]
    with suppress(OSError, ValueError, IndexError):
        left.append(1024 * int((root / "proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]))
    return max(0, min(left, default=ASSUMED))


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the use of our group and of each above it. The page cache is no use: the kernel gives it up."""
    for folder, files in _folders(root):
        with suppress(OSError, ValueError):  # no limit reads as "max"
            limit, used = (int((folder / name).read_text()) for name in (files.limit, files.used))
            with suppress(OSError, ValueError):
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used -= sum(int(stat.get(name, 0)) for name in files.page_cache)
            yield limit, max(0, used)


def _folders(root: Path) -> Iterator[tuple[Path, _CgroupFiles]]:
    """A container may be told the host's name for its group, and find that group at the top."""
    groups = {_V1: PurePosixPath(), _V2: PurePosixPath()}
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups[_V1 if controllers else _V2] = PurePosixPath(name.lstrip("/"))
    for files, group in groups.items():
        yield from ((root / files.top / folder, files) for folder in (group, *group.parents))
