"""A sandbox's main loop: run a job, answer, clean up, and exit if anything of that job would remain."""

import gc
import os
import select
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from gradserve_curvature import CurvatureError
from gradserve_worker.messages import Confinement, Done, Probe, Ready, Run, StartDevice, Tidy, frame, receive
from gradserve_worker.sandbox import device, rehearsal
from gradserve_worker.sandbox.computing import collected_warnings, run_job
from gradserve_worker.sandbox.explaining import explain
from gradserve_worker.sandbox.global_state import GlobalState
from gradserve_worker.sandbox.guards import Guards
from gradserve_worker.sandbox.host import SupervisorHost
from gradserve_worker.sandbox.job import Outcome
from gradserve_worker.sandbox.loading.code.forgetting import forget_user_code
from gradserve_worker.sandbox.memory_limit import MemoryLimit
from gradserve_worker.sandbox.process import LIBC
from gradserve_worker.sandbox.retracing import find_origin

LONG_JOB_SECONDS = 0.25  # after one, collecting garbage costs little in comparison
KEEP_HEAP_SECONDS = 2  # for a job like the last, which would only fault it all in again


class Runner:
    def __init__(self, supervisor: socket.socket, device_name: str, scratch: Path, confinement: Confinement) -> None:
        self._supervisor, self._confinement = supervisor, confinement
        self._device = device.select(device_name)
        self._host = SupervisorHost(supervisor, scratch)
        self._guards = Guards()
        if self._device.type == "cpu":  # a GPU is left alone until the supervisor says: a context costs hundreds of MiB
            self._rehearse()
        self._memory = MemoryLimit(self._device)
        self._state = GlobalState()
        self._has_spare_heap = False

    def serve(self) -> None:
        with suppress(EOFError, ConnectionError):
            while self._state.is_intact():
                self._supervisor.sendall(frame(Ready()))
                if self._has_spare_heap and not select.select([self._supervisor], [], [], KEEP_HEAP_SECONDS)[0]:
                    self._give_heap_back()
                match receive(self._supervisor):
                    case Tidy(), _:
                        self._give_heap_back()
                    case StartDevice(blocking=blocking), _:
                        self._start_device(blocking)
                    case Probe(), _:
                        done = self._attempt(lambda: rehearsal.probe(self._device))
                        self._host.finish(done.model_copy(update={"confinement": self._confinement}))
                    case Run() as run, (result, *blobs):
                        self._run(run, result, blobs)

    def _rehearse(self) -> None:
        with rehearsal.stage(self._host.scratch) as (request, host, result):
            self._guards.run(lambda: run_job(request, self._device, host, result), forget_user_code)
        forget_user_code()

    def _start_device(self, blocking: bool) -> None:
        if blocking:
            device.wait_for_each_kernel()
        with suppress(Exception):  # on a GPU that is full or broken, the job meets the same error, and reports it
            rehearsal.convolve(self._device)
            self._rehearse()
        self._memory.note_idle()
        self._state = GlobalState()

    def _run(self, run: Run, result: int, blobs: list[int]) -> None:
        def guarded(file: BinaryIO) -> Outcome:
            return self._guards.run(lambda: run_job(run.request, self._device, self._host, file, run), forget_user_code)

        def compute() -> Outcome:
            with os.fdopen(result, "wb") as file, self._host.serving(run.blobs, blobs), self._memory.applied(run):
                try:
                    return guarded(file)
                except CurvatureError as error:
                    find_origin(error, lambda: guarded(file), self._host.code, run, time.monotonic() - started)
                    raise

        started = time.monotonic()
        self._host.finish(self._attempt(compute))
        os.sched_yield()  # to the supervisor, if it has woken on this core: cleaning up can wait
        forget_user_code()
        if time.monotonic() - started > LONG_JOB_SECONDS or self._memory.has_grown():
            gc.collect()
            self._has_spare_heap = True

    def _give_heap_back(self) -> None:
        getattr(LIBC, "malloc_trim", int)(0)  # only glibc has it
        self._memory.release_device_cache()
        self._has_spare_heap = False

    def _attempt(self, compute: Callable[[], Outcome]) -> Done:
        with collected_warnings() as said:
            try:
                done = Done(values=compute().values)
            except BaseException as error:
                done = Done(error=explain(error, self._host.code, self._memory, self._device))
        done.warnings = said
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        return done
