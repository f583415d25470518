"""Gives a job fewer threads while other programs keep its cores busy, and more again when they stop.

The number belongs to the thread that runs the job, and must not change within an operation. So a timer's signal does
it, whose handler Python runs on that thread between two lines. The timer counts CPU time: a sleeping job is left alone.
"""

import ctypes
import os
import resource
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from gradserve_layers import awaits_exact_replay
from gradserve_worker.cores import IdleCores
from gradserve_worker.sandbox.process.crowding import Crowding, Usage

TICK_SECONDS = 0.004  # of each thread's running
CALM_SECONDS, REST_PER_SECOND_OF_LOOKING = 0.02, 200


class Reading(NamedTuple):
    time: float
    ran: float
    sleeps: int
    waited: dict[str, float]  # by thread


class Threads:
    def __init__(self) -> None:
        self._most = self._count = torch.get_num_threads()
        self._crowding: Crowding | None = None  # during a job
        self._last: Reading | None = None
        self._idle: IdleCores | None = None
        self._next_look = 0.0
        self.room_for: int | None = None  # as the last job ended
        signal.signal(signal.SIGVTALRM, self._on_tick)
        signal.siginterrupt(signal.SIGVTALRM, False)

    @contextmanager
    def adapting(self, start: int | None) -> Iterator[None]:
        self.room_for = None
        if start is None:
            yield
            return
        self._last, self._idle, self._next_look = None, None, 0.0
        self._crowding = crowding = Crowding(min(start, self._most), self._most)
        self.apply()
        self._start_timer()
        try:
            yield
        finally:
            self._crowding = None
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            if self._last is not None and time.monotonic() - self._last.time > 2 * TICK_SECONDS:
                with suppress(OSError, MemoryError):
                    self._look(crowding)
            self.room_for = crowding.threads
            self._set(self._most)
            self._count = self._most

    def apply(self) -> None:
        """The number changes the rounding, so it stays as it is between a forward pass and its replay bit for bit."""
        if self._crowding and self._crowding.threads != self._count and not awaits_exact_replay():
            self._set(self._crowding.threads)
            self._start_timer()

    def _set(self, count: int) -> None:
        if count != self._count == torch.get_num_threads():  # unless the job has chosen a number itself
            for setter in setters():
                setter(count)
            self._count = count

    def _start_timer(self) -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, TICK_SECONDS, TICK_SECONDS * self._count)

    def _on_tick(self, *_: object) -> None:
        with suppress(OSError, MemoryError, RecursionError):  # none of which may surface in the job's code
            if self._crowding and torch.get_num_threads() == self._count:
                if time.monotonic() >= self._next_look:
                    self._look(self._crowding)
                self.apply()

    def _look(self, crowding: Crowding) -> None:
        started, self._next_look = time.thread_time(), float("inf")  # a handler can be interrupted by the next tick
        before, now = self._last, _read()
        self._last = now
        self._idle = (self._idle or IdleCores()) if crowding.threads < self._most else None
        if before is not None:
            waited = max((seconds - before.waited.get(thread, 0) for thread, seconds in now.waited.items()), default=0)
            idle = None if self._idle is None else self._idle.since_last_asked()
            crowding.note(Usage(now.time - before.time, now.ran - before.ran, waited, now.sleeps - before.sleeps, idle))
        rest = max(CALM_SECONDS, REST_PER_SECOND_OF_LOOKING * (time.thread_time() - started))
        self._next_look = 0.0 if before is None or crowding.is_in_doubt else now.time + min(rest, 5 * CALM_SECONDS)


@cache
def setters() -> list[Callable[[int], object]]:
    """OpenMP's and MKL's own. `torch.set_num_threads` also starts a pool of threads, which spin on the busy cores."""
    with suppress(OSError, AttributeError):
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"), os.RTLD_NOLOAD)
        of_mkl = [library.MKL_Set_Num_Threads_Local] if hasattr(library, "MKL_Set_Num_Threads_Local") else []
        return [library.omp_set_num_threads, *of_mkl]
    return [torch.set_num_threads]


def _read() -> Reading:
    waited = {}
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        with suppress(OSError):  # it has ended, or the kernel keeps no such figures
            descriptor = os.open(f"/proc/self/task/{thread}/schedstat", os.O_RDONLY)
            try:
                waited[thread] = int(os.read(descriptor, 100).split()[1]) / 1e9
            finally:
                os.close(descriptor)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return Reading(time.monotonic(), usage.ru_utime + usage.ru_stime, usage.ru_nvcsw, waited)
