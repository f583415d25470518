"""Makes a forked child into a sandbox: one that dies with its zygote, and shows its stack however it ends."""

import ctypes
import faulthandler
import os
import resource
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

PR_SET_PDEATHSIG = 1
LIBC = ctypes.CDLL(None, use_errno=True)
exit_quietly = os._exit


def checked(result: int) -> None:
    """Raise the error of a call to `LIBC` that failed."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def become_sandbox(zygote: int, scratch: Path, connection: int, output: int, faults: int) -> None:
    LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != zygote:
        exit_quietly(1)
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.close(output)
    for descriptor in (connection, faults):
        os.set_inheritable(descriptor, False)

    os.chdir(scratch)
    os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # writing a core takes seconds
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # the kernel's first choice, before the worker
    _dump_stack_at_any_end(faults)


def _dump_stack_at_any_end(faults: int) -> None:
    faulthandler.enable(faults)
    # SIGUSR1 is the supervisor's way to stop a job. Chaining to the default action ends the process.
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM, signal.SIGTRAP):
        faulthandler.register(number, faults, chain=True)
    # C's `exit` runs no Python, so have it call `raise(SIGUSR2)`.
    faulthandler.register(signal.SIGUSR2, faults)
    LIBC["__cxa_atexit"](LIBC["raise"], ctypes.c_void_p(signal.SIGUSR2), None)

    def exit_with_stack(status: int) -> NoReturn:
        faulthandler.dump_traceback(faults)
        exit_quietly(status)

    os._exit = exit_with_stack
