"""Waits for a process that has been asked to end, and not for ever."""

import signal
import subprocess
from contextlib import suppress

KILL_SECONDS = 10


def await_end(process: "subprocess.Popen[bytes]", grace: int) -> None:
    """It is woken if it is stopped, and killed after `grace` seconds. A suspension of the machine counts as one."""
    for _ in range(grace):
        process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
            return
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # a disk or a driver may hold it
        process.wait(KILL_SECONDS)
