"""The limits that a container or a systemd unit puts on this process, under either version of cgroups."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# For each version: the file of the limit, that of the use, and how memory.stat names what includes the groups below.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def memory_bytes() -> int:
    """The machine's, or the tightest limit."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *memory_limits()])


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    for folder in _groups(root, "memory"):
        for limit_file, _, _ in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # `max` is no limit
                yield int((folder / limit_file).read_text())


def memory_left(root: Path = Path("/")) -> Iterator[int]:
    """The bytes under each limit. The page cache counts as free, since the kernel gives it up."""
    for folder in _groups(root, "memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                with suppress(OSError, ValueError):
                    stat = _counts(folder / "memory.stat")  # its `file` and `cache` count tmpfs too
                    used -= stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                yield limit - max(0, used)


def core_limits(root: Path = Path("/")) -> Iterator[int]:
    for folder in _groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    yield math.ceil(quota / period)


def memory_kills(root: Path = Path("/")) -> int:
    """How many of our group's processes the kernel has killed for lack of memory, the group's or the machine's."""
    for folder in _groups(root, "memory"):
        for name in ("memory.events", "memory.oom_control"):
            with suppress(OSError, KeyError):
                return _counts(folder / name)["oom_kill"]
    return 0


def _counts(file: Path) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, file.read_text().splitlines())}


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Ours and all above it. A container may be told the host's name for its group, and find that group at the top."""
    groups = {}
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups[controller if controllers else ""] = name
    for top, name in (groups or {"": "/", controller: "/"}).items():  # a confined process is told no name
        group = PurePosixPath(name.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / top / folder for folder in (group, *group.parents))
