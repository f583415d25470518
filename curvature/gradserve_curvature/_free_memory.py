"""How much more memory this process may take on a device."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

ASSUMED = 2 << 30  # where the system does not say
_CGROUP_FILES = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(0, min(_host_limits(), default=ASSUMED))


def _host_limits() -> Iterator[int]:
    """What is left of the machine's memory, and of the container's."""
    with suppress(OSError, ValueError, IndexError):
        yield 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    for names in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # no limit reads as "max"
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            yield limit - used
