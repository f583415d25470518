"""A sandbox's main loop. A job with code of its own is its first and its last; those with none may take turns.

The forward and backward jobs of one remote call count as one.
"""

import gc
import os
import select
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, NoReturn

from gradserve_common.protocol.registry import JOB_REQUEST
from gradserve_common.wire.calls.call import ModelCall
from gradserve_curvature import CurvatureError
from gradserve_worker.messages import Confinement, Done, Probe, Ready, Restart, Run, StartDevice, Tidy, frame, receive
from gradserve_worker.sandbox import device
from gradserve_worker.sandbox.diagnosis.explaining import explain
from gradserve_worker.sandbox.diagnosis.retracing import find_origin, retrace
from gradserve_worker.sandbox.faults.file_limit import note_refused_writes
from gradserve_worker.sandbox.faults.memory_limit import MemoryLimit
from gradserve_worker.sandbox.guards import Guards
from gradserve_worker.sandbox.guards.freed_storage import StartAgain
from gradserve_worker.sandbox.job import Outcome
from gradserve_worker.sandbox.linux import LIBC, exit_quietly
from gradserve_worker.sandbox.loading.code.forgetting import forget_user_code
from gradserve_worker.sandbox.process import global_state, rehearsal
from gradserve_worker.sandbox.process.computing import collected_warnings, run_job
from gradserve_worker.sandbox.process.host import SupervisorHost
from gradserve_worker.sandbox.process.importing import Ahead, ImportWatch
from gradserve_worker.sandbox.process.own_code import has_own_code
from gradserve_worker.sandbox.process.threads import Threads
from gradserve_worker.sandbox.sharing.gang import Gang

LONG_JOB_SECONDS = 0.25  # after one, collecting garbage costs little in comparison
KEEP_CALL_FROM_SECONDS = 0.05  # a quicker one is not worth the warm sandbox that keeping it may cost
KEEP_HEAP_SECONDS = 2  # for a job like the last, which would only fault it all in again


class Kit(NamedTuple):
    """What a zygote makes once, for all its sandboxes."""

    device: str
    guards: Guards
    script: rehearsal.Script
    ahead: Ahead


class Runner:
    def __init__(
        self, supervisor: socket.socket, scratch: Path, confinement: Confinement, kit: Kit, gang: Gang | None
    ) -> None:
        self._supervisor, self._confinement, self._gang = supervisor, confinement, gang
        self._device = device.select(kit.device)
        self._imports = ImportWatch(kit.ahead, scratch, lambda: self._restart("other_imports"))
        self._host = SupervisorHost(supervisor, scratch, self._after_step)
        self._threads = Threads()
        note_refused_writes()
        self._guards, self._script = kit.guards, kit.script
        if self._device.type == "cpu":  # a GPU is left alone until the supervisor says: a context costs hundreds of MiB
            self._rehearse()
        self._memory = MemoryLimit(self._device)
        self._settings: list[object] | None = None  # as they were before its first job
        self._has_spare_heap = False
        self._kept_call: ModelCall | None = None

    def serve(self) -> None:
        with suppress(EOFError, ConnectionError):
            while self._settings is None or self._settings == global_state.settings():
                self._supervisor.sendall(frame(Ready()))
                if self._has_spare_heap and not self._hears_within(KEEP_HEAP_SECONDS):
                    self._give_heap_back()
                match receive(self._supervisor):
                    case Tidy(), _:
                        gc.collect()
                        self._give_heap_back()
                        self._memory.note_idle()
                    case StartDevice() as start, _:
                        self._start_device(start)
                    case Probe(), _:
                        done = self._attempt(lambda: rehearsal.probe(self._device))
                        self._host.finish(done.model_copy(update={"confinement": self._confinement}))
                    case Run() as run, (result, *blobs):
                        self._run(run, result, blobs)

    def _hears_within(self, seconds: float) -> bool:
        events = select.poll()
        events.register(self._supervisor, select.POLLIN)
        return bool(events.poll(1000 * seconds))

    def _after_step(self) -> None:
        self._imports.settle()
        self._threads.apply()

    def _rehearse(self) -> None:
        with rehearsal.stage(self._script, self._host.scratch) as (request, host, result):
            self._guards.run(lambda: run_job(request, self._device, host, result), checks_storage=False)
        forget_user_code()

    def _start_device(self, start: StartDevice) -> None:
        if start.blocking:
            device.wait_for_each_kernel()
        try:
            rehearsal.convolve(self._device)
            self._rehearse()
        except Exception:  # on a GPU that is full or broken, a job that waits meets the same error, and reports it
            if start.ahead:
                exit_quietly(1)
        self._memory.note_idle()

    def _run(self, run: Run, result: int, blobs: list[int]) -> None:
        started = time.monotonic()
        with os.fdopen(result, "wb") as file, self._host.serving(run.blobs, blobs):
            done = self._answer(run, file)
        self._host.finish(done)
        if done.keeps_call:
            self._has_spare_heap = False
            return
        if self._host.has_own_code:
            self._supervisor.recv(1)  # until it is retired: the supervisor has still to read its peak memory
            exit_quietly(0)
        os.sched_yield()  # to the supervisor, if it has woken on this core: cleaning up can wait
        forget_user_code()
        if time.monotonic() - started > LONG_JOB_SECONDS or self._memory.has_grown():
            gc.collect()
            self._has_spare_heap = True

    def _answer(self, run: Run, file: BinaryIO) -> Done:
        if has_own_code(JOB_REQUEST.validate_json(run.request), self._host.peek):
            if self._settings is not None:
                return Done(restart="used_process")
            self._host.declare_own_code()
        elif self._settings is None:
            self._settings = global_state.settings()
        started, can_be_retraced, goes_on = time.monotonic(), False, self._kept_call is not None

        def compute() -> Outcome:
            nonlocal can_be_retraced
            with file, self._memory.applied(run), self._imports.watching(has_own_code=self._host.has_own_code):
                if run.retraces:
                    return retrace(lambda: self._guarded(run, file), run)
                try:
                    return self._guarded(run, file)
                except CurvatureError as error:
                    can_be_retraced = find_origin(error, self._host.code, run, time.monotonic() - started)
                    raise

        with self._threads.adapting(run.threads):
            done = self._attempt(compute)
        done.threads = self._threads.room_for
        done.imports, done.can_be_retraced = self._imports.report(), can_be_retraced
        is_worth_keeping = self._host.has_own_code or time.monotonic() - started > KEEP_CALL_FROM_SECONDS
        done.keeps_call = self._kept_call is not None and done.error is None and is_worth_keeping
        if not done.keeps_call:
            self._kept_call = None
        # Finding an error's cause takes a model that can run again.
        return Done(restart="kept_call") if goes_on and done.error is not None else done

    def _guarded(self, run: Run, file: BinaryIO) -> Outcome:
        job = partial(run_job, run.request, self._device, self._host, file, run, self._gang, self._kept_call)
        try:
            outcome = self._guards.run(job, checks_storage=run.checks_storage)
        except StartAgain:
            self._restart("frees_storage")
        self._kept_call = outcome.kept_call
        return outcome

    def _restart(self, reason: Restart) -> NoReturn:
        """With no exception, which the job's code could catch."""
        self._host.finish(Done(restart=reason))
        exit_quietly(0)

    def _give_heap_back(self) -> None:
        if hasattr(LIBC, "malloc_trim"):  # only glibc has it
            LIBC.malloc_trim(0)
        self._memory.release_device_cache()
        self._has_spare_heap = False

    def _attempt(self, compute: Callable[[], Outcome]) -> Done:
        with collected_warnings() as said:
            self._host.warnings = said
            try:
                outcome = compute()
                done = Done(values=outcome.values, awaited_stage=outcome.awaited_stage)
            except BaseException as error:
                done = Done(error=explain(error, self._host.code, self._memory, self._device))
        done.warnings = said
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        return done
