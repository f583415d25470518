"""Runs a job in a sandbox, and stops it when it is out of time, out of memory or no longer wanted."""

import asyncio
import time
from contextlib import ExitStack, nullcontext
from typing import NamedTuple

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.records import Progress
from gradserve_common.store.errors import BucketFull
from gradserve_worker.messages import (
    Advanced,
    CloseDraft,
    Code,
    Done,
    Open,
    OpenDraft,
    Opened,
    OpenResult,
    OpenState,
    OwnCode,
    Run,
    Saving,
    Spread,
    Vectors,
)
from gradserve_worker.supervisor.attempt import post_mortem
from gradserve_worker.supervisor.attempt.file_watch import FileWatch
from gradserve_worker.supervisor.attempt.post_mortem import Stop
from gradserve_worker.supervisor.attempt.reruns import Manner
from gradserve_worker.supervisor.machine.allowance import Allowance
from gradserve_worker.supervisor.machine.threads import StartingThreads
from gradserve_worker.supervisor.sandboxes.handle import Sandbox
from gradserve_worker.supervisor.sandboxes.kept_call import Call
from gradserve_worker.supervisor.sandboxes.link import Garbled
from gradserve_worker.supervisor.storage.files import JobFiles
from gradserve_worker.supervisor.storage.states import Schedule

# Each look takes a core from one of the job's threads, which the others then wait for. So we look only as often as
# memory could run out, at the fastest that a process can fill it.
POLL_SECONDS, SLOW_POLL_SECONDS, FILL_MIB_PER_SECOND = 0.01, 0.1, 10_000
BACKSTOP_SECONDS = 5.0  # past the limit, the zygote kills what a frozen worker cannot
BLOBS_SENT_AHEAD = 8  # all that a small job needs


class Order(NamedTuple):
    """What holds for all of an attempt's runs."""

    request: str
    allowed: Allowance
    spread: Spread | None
    has_parents_state: bool
    call: Call | None


class Execution:
    """Of a job on one device. Only the one that has the `schedule` saves the job's state."""

    def __init__(self, files: JobFiles, threads: StartingThreads, spent_s: float, schedule: Schedule | None) -> None:
        self._files, self._blobs, self._result, self._transfers = files, files.blobs, files.result, files.transfers
        self._threads, self._schedule = threads, schedule
        self._abandoned = False
        self._stop: Stop | BucketFull = Stop.TIMEOUT
        self._spent_s = spent_s
        self.progress = Progress()
        self.sandbox: Sandbox | None = None
        self.vectors: Vectors | None = None

    def abandon(self) -> None:
        self._abandoned = True

    async def run(self, sandbox: Sandbox, order: Order, manner: Manner) -> Done:
        """What the sandbox answered, or, if it did not, why. All the runs of an attempt share its time."""
        self.sandbox, self._stop, self.progress = sandbox, Stop.TIMEOUT, Progress()
        started = time.monotonic() - self._spent_s  # the wait for a sandbox between two runs is not the job's
        allowed = order.allowed
        held = FileWatch(sandbox, allowed)
        try:
            async with asyncio.timeout(allowed.run_s - self._spent_s) as deadline:
                watching = asyncio.create_task(self._watch(sandbox, allowed, held, deadline))
                try:
                    done = await self._converse(sandbox, order, manner, started)
                    if done.restart == "other_imports" and sandbox.imports:  # our wrong guess is not the job's time
                        started = time.monotonic() - self._spent_s
                    self._threads.note(done.threads)
                    is_answer = done.error is None and done.restart is None
                    if is_answer and sandbox.has_own_code and await held.has_ended_past_a_limit():
                        return Done(error=held.failure("").info())
                    return done
                finally:
                    watching.cancel()
        except EOFError:
            await sandbox.last_words()
            if time.monotonic() - started > allowed.run_s:  # the zygote's doing, while this worker was frozen
                return Done(error=post_mortem.stopped(sandbox, allowed, Stop.TIMEOUT))
            if sandbox.has_kept_call:  # it may have been killed as it waited, before we had word of that
                return Done(restart="kept_call")
            return Done(error=post_mortem.died(sandbox, allowed))
        except TimeoutError:
            await sandbox.stop()
            if isinstance(self._stop, BucketFull):
                raise self._stop from None
            if self._stop is Stop.MEMORY:
                return Done(error=post_mortem.too_large(sandbox, held))
            error, transfers = post_mortem.stopped(sandbox, allowed, self._stop), self._transfers
            if self._stop is Stop.TIMEOUT and transfers and transfers.doing:
                if transfers.outage:
                    raise transfers.failure() from None
                error.message += f" The worker was {transfers.doing} from the blob storage, which counts as its time."
            return Done(error=error)
        except Garbled as fault:
            await sandbox.stop()
            return Done(error=post_mortem.garbled(sandbox, str(fault)))
        finally:
            self._spent_s = time.monotonic() - started
            if self._schedule is not None:
                self._files.states.drop_draft()

    async def _converse(self, sandbox: Sandbox, order: Order, manner: Manner, started: float) -> Done:
        ahead, allowed, states = self._blobs.digests[:BLOBS_SENT_AHEAD], order.allowed, self._files.states
        schedule = self._schedule if manner.retraces is None else None
        with ExitStack() as opened:
            descriptors = [opened.enter_context(await self._blobs.open(blob)).fileno() for blob in ahead]
            run = Run(
                request=order.request,
                blobs=ahead,
                memory_mib=allowed.memory_mib,
                device_memory_mib=allowed.device_memory_mib,
                scratch_mib=allowed.own_scratch_mib,
                threads=self._threads.for_next_job(),
                keep_graphs=manner.keep_graphs,
                pieces=manner.pieces,
                failed_pieces=manner.failed_pieces,
                checks_storage=manner.checks_storage,
                retraces=manner.retraces,
                spill_mib=allowed.spill_mib(is_scratch_in_memory=sandbox.is_scratch_in_memory),
                saving=Saving(
                    every_s=schedule and schedule.every_s,
                    has_state=states.latest is not None,
                    has_parents_state=order.has_parents_state,
                ),
                spread=order.spread,
                may_keep_call=order.call is not None and order.call.is_forward,
            )
            await sandbox.link.send(run, [self._result.descriptor, *descriptors])
        while True:
            match message := await sandbox.link.receive():
                case Done():
                    return message
                case Advanced(done=done, total=total, unit=unit):
                    self.progress = Progress(done=done, total=total, unit=unit)
                case Vectors():
                    self.vectors = message
                case OwnCode():
                    sandbox.has_own_code = True
                case Code():
                    sandbox.remember(message)
                case Open(blob=blob):
                    with await self._blobs.open(blob) as file:
                        await sandbox.link.send(Opened(), [file.fileno()])
                case OpenResult(job=job_id):
                    async with self._files.inputs.opened(job_id) as earlier:
                        await sandbox.link.send(Opened(kind=earlier.kind), [earlier.file.fileno()])
                case OpenState(of_parent=of_parent):
                    with await states.open(of_parent=of_parent) or nullcontext() as state:
                        await sandbox.link.send(Opened(), [] if state is None else [state.fileno()])
                case OpenDraft(must=must) if schedule is not None:
                    if schedule.is_due(time.monotonic() - started, allowed.run_s) or must:
                        await states.receive(lambda pipe: sandbox.link.send(Opened(), [pipe]), allowed.scratch_mib)
                    else:
                        await sandbox.link.send(Opened())
                case CloseDraft() if schedule is not None:
                    if await self._save_state(message, schedule, started):
                        hint = "The fault is not the job's."
                        return Done(error=JobFailure("worker_lost", "The job's worker has stopped.", hint).info())
                case _:
                    raise Garbled(f"the message {message.type!r} out of turn")

    async def _save_state(self, closed: CloseDraft, schedule: Schedule, started: float) -> bool:
        """Whether the job is now to go to another worker."""
        states = self._files.states
        is_saved = closed.is_whole and await states.save(time.monotonic() - started)
        states.drop_draft()
        states.is_kept = is_saved and closed.is_last
        schedule.note_save(now := time.monotonic() - started)
        return is_saved and not closed.is_last and schedule.wants_to_hand_over(now)

    async def _watch(self, sandbox: Sandbox, allowed: Allowance, held: FileWatch, deadline: asyncio.Timeout) -> None:
        await asyncio.sleep(POLL_SECONDS)  # a tiny job is over by now, and has not woken the zygote
        await sandbox.set_deadline(allowed.run_s + BACKSTOP_SECONDS)
        surveying = asyncio.create_task(held.keep_up())
        try:
            while not deadline.expired():
                if (stop := await self._reason_to_stop(held)) and not deadline.expired():
                    self._stop = stop
                    deadline.reschedule(0)
                    return
                until_full = held.room_mib / FILL_MIB_PER_SECOND
                await asyncio.sleep(min(max(until_full, POLL_SECONDS), SLOW_POLL_SECONDS))
        finally:
            surveying.cancel()

    async def _reason_to_stop(self, held: FileWatch) -> Stop | BucketFull | None:
        if self._abandoned:
            return Stop.ABANDONED
        try:
            await self._result.check_room()
        except BucketFull as full:
            return full
        return Stop.MEMORY if await held.must_stop() else None
