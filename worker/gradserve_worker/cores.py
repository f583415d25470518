"""How many of this process's cores nobody is using."""

import os
import time
from contextlib import suppress
from pathlib import Path

LEAST_SECONDS = 0.1  # the kernel counts idle time in hundredths of a second
NEARLY = 0.3  # a core that is used less than this is as good as free
IDLE_COLUMNS = slice(4, 6)  # of /proc/stat: idle, and waiting for a disk


class IdleCores:
    def __init__(self) -> None:
        self._since = time.monotonic(), _idle_seconds()

    def since_last_asked(self) -> float | None:
        """On average. None if it is too soon to tell."""
        then, idle_before = self._since
        if time.monotonic() - then < LEAST_SECONDS:
            return None
        now, idle = self._since = time.monotonic(), _idle_seconds()
        return (idle - idle_before) / (now - then)


def unwanted_cores() -> int:
    """At this instant, and at the least: the machine's other running threads may all be on our cores."""
    with suppress(OSError, ValueError, IndexError):
        running = int(Path("/proc/loadavg").read_bytes().split()[3].partition(b"/")[0])
        return len(os.sched_getaffinity(0)) - (running - 1)
    return 0


def _idle_seconds() -> float:
    ours = {b"cpu%d" % core for core in os.sched_getaffinity(0)}
    with suppress(OSError, ValueError):
        rows = (line.split() for line in Path("/proc/stat").read_bytes().splitlines() if line.startswith(b"cpu"))
        idle_ticks = sum(int(ticks) for row in rows if row[0] in ours for ticks in row[IDLE_COLUMNS])
        return idle_ticks / os.sysconf("SC_CLK_TCK")
    return 0.0
