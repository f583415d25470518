"""Processes that never outlive the one that started them."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from gradserve.admin.ending import await_end
from gradserve_common.liveness import Pulse

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
LIBC = ctypes.CDLL(None)
STOPPED_SECONDS = 4
HUNG_SECONDS = 30  # each of them has a timer that wakes it every few seconds


@dataclass
class Child:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    descriptors: Sequence[int] = ()
    stdin: bytes = b""
    stdout: int | None = None
    process: "subprocess.Popen[bytes]" = field(init=False)
    pulse: Pulse = field(init=False)

    def start(self) -> "Child":
        parent = os.getpid()

        def die_with_parent() -> None:
            LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                os._exit(1)

        self.process = subprocess.Popen(
            self.command,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=self.stdout,
            pass_fds=self.descriptors,
            start_new_session=True,  # Ctrl-C comes to us alone, and we stop them in order
            preexec_fn=die_with_parent,
        )
        self.pulse = Pulse(self.process.pid)
        assert self.process.stdin is not None
        with suppress(BrokenPipeError), self.process.stdin as stdin:
            stdin.write(self.stdin)
        return self

    def is_frozen(self) -> bool:
        """Ask at least twice a second. One that is busy, or waits for a core or a disk, is not."""
        self.pulse.look()
        return self.pulse.stopped_s >= STOPPED_SECONDS or self.is_hung()

    def is_hung(self) -> bool:
        self.pulse.look()
        return self.pulse.still_s >= HUNG_SECONDS

    def wake(self) -> None:
        if self.pulse.stopped_s:
            self.process.send_signal(signal.SIGCONT)
            self.pulse.stopped_s = 0.0

    def stop(self, grace: int) -> None:
        self.process.terminate()
        await_end(self.process, grace)


def adopt_orphans() -> None:
    """A killed worker's zygotes become our children, so that we can see them end."""
    LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1)


def reap(known: Sequence[Child]) -> bool:
    """Collect the children that have ended. Returns whether any is left."""
    processes = {child.process.pid: child.process for child in known if child.process.returncode is None}
    try:
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in processes:
                processes.pop(ended.si_pid).wait()
            else:
                os.waitpid(ended.si_pid, 0)
    except ChildProcessError:
        return False
    return True
