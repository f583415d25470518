"""One attempt at one job: from its claim to its record, however it ends."""

import asyncio
import time
from contextlib import suppress

import structlog

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.fields import ModelRequest, Request
from gradserve_common.protocol.records import Stats
from gradserve_common.protocol.registry import JOB_REQUEST, KINDS
from gradserve_common.settings import Settings
from gradserve_common.store import Store
from gradserve_common.store.buckets.s3 import S3
from gradserve_common.store.database import persist
from gradserve_common.store.errors import BucketDown, BucketFull, DatabaseDown
from gradserve_common.store.queue.attempts import Claim
from gradserve_common.store.queue.views import Ending
from gradserve_worker.memory import name_vectors
from gradserve_worker.messages import Done
from gradserve_worker.supervisor.attempt.execution import Execution
from gradserve_worker.supervisor.attempt.reruns import Manner, run_with_reruns
from gradserve_worker.supervisor.attempt.vetting import vetted
from gradserve_worker.supervisor.machine.allowance import allowance
from gradserve_worker.supervisor.machine.devices import Device
from gradserve_worker.supervisor.sandboxes.habits import Likeness, model_likeness
from gradserve_worker.supervisor.sandboxes.handle import Sandbox
from gradserve_worker.supervisor.sandboxes.pool import Needs, Sandboxes
from gradserve_worker.supervisor.storage.blobs import JobBlobs
from gradserve_worker.supervisor.storage.inputs import JobInputs
from gradserve_worker.supervisor.storage.log import JobLog
from gradserve_worker.supervisor.storage.result import JobResult
from gradserve_worker.supervisor.storage.transfers import Transfers

REPORT_SECONDS = 0.2  # also how soon a job that was canceled stops
LOG_SECONDS = 1.0
log = structlog.get_logger()


class Attempt:
    def __init__(self, claim: Claim, device: Device, settings: Settings, store: Store, sandboxes: Sandboxes) -> None:
        self._claim, self._device, self._settings, self._store = claim, device, settings, store
        self._sandboxes = sandboxes
        transfers = Transfers(claim, store.bucket, store.blobs) if isinstance(store.bucket, S3) else None
        self._blobs, self._result = JobBlobs(claim, store, transfers), JobResult(claim, store, transfers)
        self._inputs, self._log = JobInputs(claim, store, transfers), JobLog(claim, store)
        self._execution = Execution(self._blobs, self._inputs, self._result, transfers, sandboxes.threads)
        self._waited_s = 0.0  # for sandboxes, as while CUDA starts

    async def run(self) -> Ending:
        started = time.monotonic()
        log.info("job started", device=self._device.label)
        reporting = asyncio.create_task(self._report())
        ending = Ending(stats=Stats(device=self._device.label))
        try:
            await self._execute(ending)
        except Exception as error:
            ending.error = self._explain(error).info()
            await self._blobs.find_other_losses()
        finally:
            reporting.cancel()
        ending.stats.run_s = round(time.monotonic() - started - self._waited_s, 6)
        ending = vetted(ending)
        status = await persist(lambda: self._store.attempts.finish(self._claim, self._execution.progress, ending))
        if status != "succeeded":
            await self._result.withdraw()
            await self._log.delete_if_forgotten()
        self._log_end(status, ending)
        return ending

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

    async def _execute(self, ending: Ending) -> None:
        text = await self._blobs.request()
        request = JOB_REQUEST.validate_json(text)
        allowed, lowered = allowance(request.limits, KINDS[request.kind], self._device, self._settings)
        ending.add_warnings(dict.fromkeys(lowered, "lower_limit"))
        likeness = self._likeness(request) if request.isolation == "warm" else None

        async def run(manner: Manner) -> Done:
            needs = Needs(manner.may_be_warm, manner.imports_ahead, manner.blocking, manner.is_alone)
            with self._result:
                asked = time.monotonic()
                sandbox = await self._sandboxes.take(likeness, needs)
                self._waited_s += time.monotonic() - asked
                try:
                    done = await self._execution.run(sandbox, text, allowed, manner)
                    await self._blobs.check_unchanged()
                    self._inputs.check_unchanged()
                    if sandbox.imports and done.error is not None and done.error.code == "sandbox_violation":
                        done = Done(restart="other_imports")  # a library may have kept its nursery's HOME
                    if done.error is not None and self._execution.vectors:
                        name_vectors(done.error, self._execution.vectors)
                    if done.restart is None and manner.retraces is None:
                        await self._keep_what_it_made(sandbox, done, ending)
                except BaseException:
                    sandbox.retire()
                    raise
            self._sandboxes.release(sandbox, likeness, done, needs)
            return done

        def is_crowded() -> bool:
            may_fill_the_gpu = allowed.device_memory_mib == self._device.device_memory_mib
            return may_fill_the_gpu and self._sandboxes.spare_held_gpu_memory

        with self._inputs.named_in(request):
            done = await run_with_reruns(run, KINDS[request.kind], is_crowded)
        ending.add_warnings(done.warnings)
        ending.values, ending.error = done.values, done.error

    def _likeness(self, request: Request) -> Likeness:
        model = request.model.model_dump_json() if isinstance(request, ModelRequest) else ""
        return Likeness(self._claim.tenant, tuple(request.code()), model_likeness(model, self._claim.blob_sizes))

    async def _keep_what_it_made(self, sandbox: Sandbox, done: Done, ending: Ending) -> None:
        ending.stats.peak_memory_mib = max(sandbox.peak_mib(), ending.stats.peak_memory_mib or 0)
        try:
            if done.error is None:
                saved = await self._result.save()
                ending.tensors, ending.result_bytes, ending.result_digest, ending.has_plot = saved
        finally:  # after the result, which has sat out any outage
            await self._log.save(sandbox.output)

    async def _report(self) -> None:
        logged = time.monotonic()
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            with suppress(DatabaseDown):  # the job goes on, and its answer waits for Redis
                if not await self._store.attempts.report(self._claim, self._execution.progress):
                    self._execution.abandon()
                    return
            if self._execution.sandbox and time.monotonic() - logged >= LOG_SECONDS:
                logged = time.monotonic()
                self._log.save_meanwhile(self._execution.sandbox.output)  # the lease must not wait for S3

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
