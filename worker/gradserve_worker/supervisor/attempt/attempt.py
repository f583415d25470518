"""One attempt at one job: from its claim to its record, however it ends."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import structlog

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.fields import ModelRequest, Request, Spreading
from gradserve_common.protocol.records import Progress, Stats
from gradserve_common.protocol.registry import JOB_REQUEST, KINDS
from gradserve_common.settings import Settings
from gradserve_common.store import Store
from gradserve_common.store.database import persist
from gradserve_common.store.errors import BucketDown, BucketFull, DatabaseDown
from gradserve_common.store.queue.attempts import Claim
from gradserve_common.store.queue.views import Ending
from gradserve_worker.memory import name_vectors
from gradserve_worker.messages import Done, Spread
from gradserve_worker.supervisor.attempt.crew import Crew, Station
from gradserve_worker.supervisor.attempt.execution import Execution, Order
from gradserve_worker.supervisor.attempt.ranks import judge, start_ranks
from gradserve_worker.supervisor.attempt.reruns import Manner, run_with_reruns
from gradserve_worker.supervisor.attempt.vetting import vetted
from gradserve_worker.supervisor.machine.allowance import allowance
from gradserve_worker.supervisor.sandboxes.habits import Likeness, model_likeness
from gradserve_worker.supervisor.sandboxes.handle import Sandbox
from gradserve_worker.supervisor.sandboxes.kept_call import call_of
from gradserve_worker.supervisor.sandboxes.pool import Needs
from gradserve_worker.supervisor.storage.files import JobFiles
from gradserve_worker.supervisor.storage.states import Schedule

REPORT_SECONDS = 0.2  # also how soon a job that was canceled stops
LOG_SECONDS = 1.0
MOST_PASSES = 200  # of one spread
log = structlog.get_logger()


class Attempt:
    def __init__(
        self,
        claim: Claim,
        station: Station,
        crew: Crew,
        settings: Settings,
        store: Store,
        is_stopping: Callable[[], bool],
    ) -> None:
        """The caller holds the station's lock, unless the job needs several devices."""
        self._claim, self._station, self._crew, self._settings, self._store = claim, station, crew, settings, store
        self._files, self._is_stopping = JobFiles(claim, store), is_stopping
        self._executions: list[Execution] = []  # one for each device
        self._gathering: asyncio.Timeout | None = None
        self._waited_s = 0.0  # for devices and sandboxes, as while CUDA starts
        self._is_abandoned = False

    async def run(self) -> Ending:
        started, files = time.monotonic(), self._files
        log.info("job started", device=self._station.device.label)
        reporting = asyncio.create_task(self._report())
        ending, awaited = Ending(stats=Stats(device=self._station.device.label)), None
        try:
            async with self._stations(ending) as stations:
                awaited = await self._execute(stations, ending)
        except Exception as error:
            ending.error = self._explain(error).info()
            await files.blobs.find_other_losses()
        finally:
            reporting.cancel()
        ending.stats.run_s = round(time.monotonic() - started - self._waited_s, 6)
        if awaited is not None:
            has_spread = await persist(lambda: self._store.attempts.spread(self._claim, *awaited))
            log.info("job spread" if has_spread else "attempt abandoned", shares=awaited[1])
            return ending
        keeps_state, ending = self._offer_to_resume(ending), vetted(ending)
        status = await persist(
            lambda: self._store.attempts.finish(self._claim, self._progress, ending, keeps_state=keeps_state)
        )
        await files.states.settle()
        if status != "succeeded":
            await files.result.withdraw()
            await files.log.delete_if_forgotten()
        self._log_end(status, ending)
        return ending

    @property
    def _progress(self) -> Progress:
        """Of several devices, those that count what the first does add up."""
        if len(self._executions) < 2:
            return self._executions[0].progress if self._executions else Progress()
        first = self._executions[0].progress
        alike = [execution.progress for execution in self._executions if execution.progress.unit == first.unit]
        total = sum(progress.total or 0 for progress in alike) or None
        return Progress(done=sum(progress.done for progress in alike), total=total, unit=first.unit)

    @asynccontextmanager
    async def _stations(self, ending: Ending) -> AsyncIterator[list[Station]]:
        claim, attempts, asked = self._claim, self._store.attempts, time.monotonic()
        if claim.devices == 1:
            yield [self._station]
            return
        async with AsyncExitStack() as holding:
            with suppress(DatabaseDown):  # it only saves a second
                await attempts.wake(claim.pool, [station.slot_id for station in self._crew.stations])
            try:
                async with asyncio.timeout(0 if self._is_abandoned else None) as self._gathering:
                    stations = await holding.enter_async_context(self._crew.gathered(claim.devices, self._station))
            except TimeoutError:
                raise JobFailure("canceled", "The job is no longer this worker's.", "") from None
            finally:
                self._gathering, self._waited_s = None, time.monotonic() - asked
            ending.stats.device = ",".join(station.device.label for station in stations)
            with suppress(DatabaseDown):
                await attempts.note_slots(claim, [station.slot_id for station in stations])
            try:
                yield stations
            finally:
                for station in stations:
                    if station.sandboxes.none_started or (ending.error and ending.error.code == "device_error"):
                        await station.check_device()

    def _offer_to_resume(self, ending: Ending) -> bool:
        """Whether the job's state is to outlast it."""
        states, error = self._files.states, ending.error
        if self._claim.share is not None:
            if error is not None:
                error.details["share"] = self._claim.job_id
            return False
        stops_short = (
            error.code == "timeout" or (states.is_kept and error.code == "not_converged") if error else states.is_kept
        )
        if error is not None and stops_short and states.has_own:
            how = f'Its work is saved: to go on from there, send it again with resume="{self._claim.job_id}".'
            error.hint = f"{error.hint or ''} {how}".lstrip()
            error.details["resume"] = self._claim.job_id
        elif error is not None and error.code in ("timeout", "not_converged") and states.obstacle:
            error.hint = f"{error.hint or ''} Its work could not be saved for resume: {states.obstacle}.".lstrip()
        return stops_short

    def _log_end(self, status: str | None, ending: Ending) -> None:
        """Never the error's message, which may quote the tenant's code or data."""
        code = ending.error.code if ending.error else None
        figures = ending.stats.model_dump(exclude_none=True)
        if status is None:  # it was canceled, or its lease was lost
            log.info("attempt abandoned", **figures)
        elif status == "queued":
            log.warning("job retried", code=code, **figures)
        else:
            log.info("job ended", status=status, code=code, **figures)

    async def _execute(self, stations: list[Station], ending: Ending) -> tuple[str, int] | None:
        """If the job is to be spread: the pass that its shares are to make, and their number."""
        claim, files, text = self._claim, self._files, await self._files.blobs.request()
        request = JOB_REQUEST.validate_json(text)
        kind, spread = KINDS[request.kind], _spread(request, claim)
        allowed, lowered = allowance(request.limits, kind, [station.device for station in stations], self._settings)
        ending.add_warnings(dict.fromkeys(lowered, "lower_limit"))
        likeness = self._likeness(request) if request.isolation == "warm" and len(stations) == 1 else None
        call = call_of(request, claim.tenant) if likeness else None
        order = Order(text, allowed, spread, claim.parents_state is not None, call)
        spent_s = claim.state.spent_s if claim.state and files.states.has_own else 0.0
        schedule = Schedule(self._settings.checkpoint_seconds, spent_s, self._is_stopping)
        self._executions = [
            Execution(files, station.sandboxes.threads, spent_s, None if rank else schedule)
            for rank, station in enumerate(stations)
        ]
        if self._is_abandoned:
            self._abandon()

        def is_crowded() -> bool:
            may_fill_the_gpu = any(
                allowed.device_memory_mib == station.device.device_memory_mib for station in stations
            )
            return may_fill_the_gpu and any(station.sandboxes.spare_held_gpu_memory for station in stations)

        with files.inputs.named_in(request):
            done = await run_with_reruns(
                partial(self._run_once, stations, order, likeness, ending),
                kind,
                is_crowded,
                lambda: files.states.has_own,
            )
        ending.add_warnings(files.inputs.warnings_of_shares | done.warnings)
        ending.values, ending.error = done.values, done.error
        if done.error is None and done.awaited_stage is not None:
            return self._awaited(done.awaited_stage, spread)
        if done.error is None and isinstance(request, Spreading) and request.spread and claim.share is None:
            ending.values["jobs"] = list(claim.all_shares) or [claim.job_id]
        return None

    def _awaited(self, stage: str, spread: Spread | None) -> tuple[str, int]:
        if spread is None or spread.number is not None or len(self._claim.all_shares) >= MOST_PASSES * spread.count:
            hint = "Give it more memory, so that it needs fewer passes. Its code must not write to the worker's socket."
            raise JobFailure("crashed", "The job asked for more shares than it may have.", hint)
        if obstacle := self._files.states.obstacle:
            message = f"What the job's shares are to go on from cannot be saved: {obstacle}."
            raise JobFailure("storage_full", message, "Make room, or send the job without spread.")
        return stage, spread.count

    async def _run_once(
        self, stations: list[Station], order: Order, likeness: Likeness | None, ending: Ending, manner: Manner
    ) -> Done:
        if manner != Manner():  # a job that runs again neither keeps a graph nor uses one
            order = order._replace(call=None)
        files = self._files
        needs = Needs(manner.may_be_warm, manner.imports_ahead, manner.blocking, manner.is_alone, order.call)
        with files.result:
            asked = time.monotonic()
            if len(stations) == 1:
                sandboxes = [await stations[0].sandboxes.take(likeness, needs)]
            else:
                sandboxes = await start_ranks(stations, needs)
            self._waited_s += time.monotonic() - asked
            try:
                runs = [
                    execution.run(sandbox, order, manner)
                    for execution, sandbox in zip(self._executions, sandboxes, strict=True)
                ]
                if len(runs) == 1:
                    done, rank = await runs[0], 0
                else:
                    labels = [station.device.label for station in stations]
                    done, rank = await judge([*map(asyncio.create_task, runs)], labels)
                await files.blobs.check_unchanged()
                files.inputs.check_unchanged()
                if sandboxes[rank].imports and done.error is not None and done.error.code == "sandbox_violation":
                    done = Done(restart="other_imports")  # a library may have kept its nursery's HOME
                if done.error is not None and (vectors := self._executions[rank].vectors):
                    name_vectors(done.error, vectors)
                if done.restart is None and manner.retraces is None:
                    peaks = [sandbox.peak_mib() for sandbox in sandboxes]
                    ending.stats.peak_memory_mib = max(*peaks, ending.stats.peak_memory_mib or 0)
                    await self._keep_what_it_made(sandboxes[rank], done, ending)
            except BaseException:
                for sandbox in sandboxes:
                    sandbox.retire()
                raise
        for station, sandbox in zip(stations, sandboxes, strict=True):
            station.sandboxes.release(sandbox, likeness, done, needs)
        return done

    def _likeness(self, request: Request) -> Likeness:
        model = request.model.model_dump_json() if isinstance(request, ModelRequest) else ""
        return Likeness(self._claim.tenant, tuple(request.code()), model_likeness(model, self._claim.blob_sizes))

    async def _keep_what_it_made(self, sandbox: Sandbox, done: Done, ending: Ending) -> None:
        try:
            if done.error is None and done.awaited_stage is None:
                saved = await self._files.result.save()
                ending.tensors, ending.result_bytes, ending.result_digest, ending.has_plot = saved
        finally:  # after the result, which has sat out any outage
            await self._files.log.save(sandbox.output)

    async def _report(self) -> None:
        logged = time.monotonic()
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            with suppress(DatabaseDown):  # the job goes on, and its answer waits for Redis
                if not await self._store.attempts.report(self._claim, self._progress):
                    self._abandon()
                    return
            sandbox = self._executions[0].sandbox if self._executions else None
            if sandbox and time.monotonic() - logged >= LOG_SECONDS:
                logged = time.monotonic()
                self._files.log.save_meanwhile(sandbox.output)  # the lease must not wait for S3

    def _abandon(self) -> None:
        self._is_abandoned = True
        if self._gathering is not None:
            self._gathering.reschedule(0)
        if self._files.transfers:
            self._files.transfers.abandon()
        for execution in self._executions:
            execution.abandon()

    def _explain(self, error: Exception) -> JobFailure:
        if isinstance(error, JobFailure):
            return error
        if isinstance(error, BucketFull):
            hint = "Delete old jobs, or give the blob storage more room; then send the job again."
            return JobFailure("storage_full", f"There is no room for the job's result: {error}.", hint)
        log.error("attempt failed", exc_info=error)
        part = "The blob storage" if isinstance(error, BucketDown) else "The worker"
        hint = "The fault is ours, and the worker's log has its cause. Send the job again."
        return JobFailure("internal", f"{part} failed ({type(error).__name__}).", hint)


def _spread(request: Request, claim: Claim) -> Spread | None:
    count = min(request.spread or 1, len(request.data)) if isinstance(request, Spreading) else 1
    return Spread(count=count, number=claim.share, stage=claim.stage, ended=list(claim.shares)) if count > 1 else None
