"""How much memory a device has, and how much more this process may take."""

from contextlib import suppress
from pathlib import Path

import torch

from gradserve_common import cgroups

ASSUMED = 2 << 30  # where the system does not say


def total_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    with suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        return cgroups.memory_bytes()
    return None


def free_memory(device: torch.device, root: Path = Path("/")) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    left = list(cgroups.memory_left(root))
    with suppress(OSError, ValueError, IndexError):
        left.append(1024 * int((root / "proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]))
    return max(0, min(left, default=ASSUMED))
