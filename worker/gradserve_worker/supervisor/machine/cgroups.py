"""The limits that a container or a systemd unit puts on this process, under either version of cgroups."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """In bytes."""
    for folder in _groups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # `max` is no limit
                yield int((folder / name).read_text())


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
                return int(dict(line.split() for line in (folder / name).read_text().splitlines())["oom_kill"])
    return 0


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Ours and all above it. A container may be told the host's name for its group, and find that group at the top."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top = root / "sys/fs/cgroup" / (controller if controllers else "")
                group = PurePosixPath(name.lstrip("/"))
                yield from (top / folder for folder in (group, *group.parents))
