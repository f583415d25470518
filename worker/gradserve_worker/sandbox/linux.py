"""Makes a forked child into a sandbox: one that dies with its zygote, and shows its stack however it ends."""

import ctypes
import faulthandler
import os
import pickle
import re
import resource
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import NoReturn, TypeVar

from gradserve_common.liveness import STOP_SIGNALS

T = TypeVar("T")
PR_SET_PDEATHSIG, MADV_COLLAPSE = 1, 25
ANONYMOUS_MAPPINGS = re.compile(r"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?$", re.MULTILINE)
LIBC = ctypes.CDLL(None, use_errno=True)
exit_quietly = os._exit


def checked(result: int) -> None:
    """Raise the error of a call to `LIBC` that failed."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def descriptors() -> set[str]:
    return set(os.listdir("/proc/self/fd"))  # noqa: PTH208


def in_a_child(make: Callable[[], T]) -> T:
    """What `make` gives, with none of its effects on this process."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(make(), pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            exit_quietly(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        made: T = pickle.load(pipe)
    os.waitpid(child, 0)
    return made


def use_huge_pages() -> None:
    """For the memory that the process has now, which halves the cost of a fork and of its exit. From Linux 6.1."""
    for start, end in ANONYMOUS_MAPPINGS.findall(Path("/proc/self/maps").read_text()):
        LIBC.madvise(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(end, 16) - int(start, 16)), MADV_COLLAPSE)


def can_fork() -> bool:
    """Not once a thread runs, as OpenMP's and CUDA's do. OpenBLAS ends its own at a fork, so one is tried first."""
    in_a_child(int)
    return len(os.listdir("/proc/self/task")) == 1  # noqa: PTH208


def wake_when_orphaned() -> None:
    """A zygote that was stopped along with its worker must still see it go, and take its sandboxes along."""
    LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGCONT)


def leave_zygote(zygote: int, scratch: Path, connection: int, output: int, faults: int) -> None:
    LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != zygote:
        exit_quietly(1)
    os.setsid()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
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


def dump_stack_at_any_end(faults: int) -> None:
    faulthandler.enable(faults)
    # SIGUSR1 is the supervisor's way to stop a job. Chaining to the default action ends the process.
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM, signal.SIGTRAP):
        signal.signal(number, signal.SIG_DFL)  # as under nohup, the worker may have been told to ignore it
        faulthandler.register(number, faults, chain=True)
    # C's `exit` runs no Python, so have it call `raise(SIGUSR2)`.
    faulthandler.register(signal.SIGUSR2, faults)
    LIBC["__cxa_atexit"](LIBC["raise"], ctypes.c_void_p(signal.SIGUSR2), None)

    def exit_with_stack(status: int) -> NoReturn:
        faulthandler.dump_traceback(faults)
        exit_quietly(status)

    os._exit = exit_with_stack


def heed_own_stop_signals() -> None:
    """The worker starts us with these blocked, since they are meant for it. One that a job sends itself is not."""
    senders = {
        ("os", "posix"): ("kill", "killpg"),
        ("signal", "_signal"): ("raise_signal", "pthread_kill"),
    }
    for modules, names in senders.items():
        for name in names:
            send = _delivering(getattr(sys.modules[modules[0]], name))
            for module in modules:
                setattr(sys.modules[module], name, send)


def _delivering(send: Callable[..., None]) -> Callable[..., None]:
    @wraps(send)
    def send_and_deliver(*arguments: int) -> None:
        if not arguments or arguments[-1] not in STOP_SIGNALS:
            return send(*arguments)
        if send.__name__ == "pthread_kill":  # no other thread would take it
            return signal.raise_signal(arguments[-1])
        before = signal.pthread_sigmask(signal.SIG_UNBLOCK, arguments[-1:])
        try:
            return send(*arguments)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    return send_and_deliver
