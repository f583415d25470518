"""Tells a process that is frozen from one that is only slow, and a request to stop from its echo.

Time is counted in looks, not read from a clock. So a machine that was suspended, or too busy to run the one who
looks, has used up nobody's time.
"""

import re
import signal
import time
from contextlib import suppress
from pathlib import Path

LOOK_SECONDS = 0.5
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
ECHO_SECONDS = 1
STATE = re.compile(rb"^State:\s+(\w)", re.MULTILINE)
SWITCHES = re.compile(rb"ctxt_switches:\s+(\d+)")


class Pulse:
    """Whether the kernel has run a process's main thread. One that waits for a core or a disk counts as running."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.still_s = 0.0  # for how long it has not run
        self.stopped_s = 0.0  # how much of that a signal, such as SIGSTOP, has kept it from running
        self._switches = 0
        self._looked = 0.0

    def look(self) -> None:
        """Call it at least every `LOOK_SECONDS`. More often costs nothing."""
        if time.monotonic() - self._looked < 0.9 * LOOK_SECONDS:
            return
        self._looked = time.monotonic()
        state, switches = _read(self.pid)
        # gVisor counts no switches, so there a sleeper cannot be told from a process that wakes between looks.
        is_still = switches == self._switches and (state in ("T", "t") or (state == "S" and switches > 0))
        self.still_s = self.still_s + LOOK_SECONDS if is_still else 0.0
        self.stopped_s = self.stopped_s + LOOK_SECONDS if is_still and state == "T" else 0.0
        self._switches = switches


def is_stopped(pid: int) -> bool:
    """By a signal or a debugger."""
    return _read(pid)[0] in ("T", "t")


def _read(pid: int) -> tuple[str, int]:
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        if state := STATE.search(status):
            return state[1].decode(), sum(map(int, SWITCHES.findall(status)))
    return "", 0


class StopRequests:
    """The first signal asks for the jobs in hand to be finished, and a second for a stop at once."""

    def __init__(self) -> None:
        self.is_urgent = False
        self._heard: set[int] = set()
        self._first = 0.0

    def __bool__(self) -> bool:
        return bool(self._heard)

    def hear(self, number: int) -> None:
        """systemd may follow its signal with another kind, and a terminal that closes sends SIGHUP twice."""
        if not self._heard:
            self._first = time.monotonic()
        elif number in (signal.SIGTERM, signal.SIGINT):
            is_late = time.monotonic() - self._first > ECHO_SECONDS and not self._heard.isdisjoint(STOP_SIGNALS)
            self.is_urgent |= number in self._heard or is_late
        self._heard.add(number)


def heeded_stop_signals() -> list[signal.Signals]:
    """Not SIGHUP under nohup."""
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [number for number in STOP_SIGNALS if number != signal.SIGHUP or not is_under_nohup]
