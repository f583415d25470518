"""One device, serving one job at a time."""

import asyncio
import os
import platform
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from enum import Enum, auto
from functools import cache
from importlib.metadata import distributions

import structlog
from structlog.contextvars import bind_contextvars, bound_contextvars

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.records import Progress, WorkerInfo
from gradserve_common.settings import Misconfigured, Settings
from gradserve_common.store import Store
from gradserve_common.store.database import persist, persist_while
from gradserve_common.store.errors import DatabaseDown
from gradserve_common.store.queue.attempts import Claim
from gradserve_common.store.queue.tickets import Pool
from gradserve_common.store.queue.views import Ending
from gradserve_worker.supervisor.attempt.attempt import Attempt
from gradserve_worker.supervisor.attempt.crew import Crew, Station
from gradserve_worker.supervisor.machine.devices import Device
from gradserve_worker.supervisor.machine.gpus import driver_answers
from gradserve_worker.supervisor.machine.tenancy import Tenancy
from gradserve_worker.supervisor.sandboxes.pool import Sandboxes
from gradserve_worker.supervisor.sandboxes.self_test import self_test
from gradserve_worker.supervisor.storage.health import RECHECK_SECONDS, storage_fault

STOPPING = "Its worker is stopping, once the job in hand has finished."
log = structlog.get_logger()


Claiming = Callable[[Pool, str, int], Awaitable[Claim | None]]
Recheck = Callable[[], Awaitable[str | None]]  # waits a while, and gives the fault if it is still there


class State(Enum):
    """STARTING, then READY and BUSY in turn, with spells OUT_OF_SERVICE.

    Told to stop, an idle slot withdraws at once. A busy one is FINISHING, and then LEAVING.
    """

    STARTING = auto()
    READY = auto()
    BUSY = auto()
    OUT_OF_SERVICE = auto()
    FINISHING = auto()
    LEAVING = auto()


class Slot:
    def __init__(self, device: Device, crew: Crew, settings: Settings, store: Store) -> None:
        self._device, self._crew, self._settings, self._store = device, crew, settings, store
        self._sandboxes = Sandboxes(device, settings)
        self._tenancy = Tenancy(store.database, settings)
        self._taking: asyncio.Task[None] | None = None
        self._state = State.STARTING
        self._has_news = asyncio.Event()
        self._recheck: Recheck = self._recheck_device  # of whatever `_info.fault` names
        self._info = WorkerInfo(
            id=f"{socket.gethostname()}-{os.getpid()}-{os.urandom(2).hex()}",
            device=device.label,
            device_name=device.name,
            threads=device.threads,
            memory_mib=device.memory_mib,
            device_memory_mib=device.device_memory_mib,
            scratch_mib=device.scratch_mib,
            python=platform.python_version(),
            packages=_packages(),
        )
        self._is_stopping = False
        self._station = Station(
            self._info.id, device, self._sandboxes, self._is_in_service, self._leave_service_if_broken
        )
        crew.stations.append(self._station)

    @property
    def has_job(self) -> bool:
        return self._state in (State.BUSY, State.FINISHING)

    async def serve(self) -> None:
        """Until cancelled, which lets the job in hand finish."""
        bind_contextvars(slot=self._info.id)
        chores = [asyncio.create_task(self._keep_announcing())]
        try:
            async with self._station.lock:
                await self._check_device()
                self._refuse_to_start_if_unfit()
                await self._sandboxes.stock()
                await self._heed_keys()
            chores.append(asyncio.create_task(self._keep_heeding_keys()))
            while True:
                await (self._await_cure() if self._info.fault else self._take_jobs())
        finally:
            for chore in chores:
                chore.cancel()
            with suppress(DatabaseDown):
                await self._store.workers.withdraw(self._device.pool, self._info.id)
            async with self._station.lock:  # another slot's job may have the device
                await self._sandboxes.close()

    def note_stopping(self) -> None:
        """An idle slot is about to withdraw. A busy one stays listed, but must draw no more jobs."""
        self._is_stopping = True
        if self._state is State.BUSY:
            self._enter_and_announce(State.FINISHING)

    def _is_in_service(self) -> bool:
        return not (self._info.fault or self._is_stopping)

    def _enter_and_announce(self, state: State) -> None:
        self._state = state
        self._has_news.set()

    async def _check_device(self) -> None:
        self._info.fault, confinement = await self_test(self._sandboxes)
        if confinement is not None:
            self._info.confinement, self._info.warnings = confinement.applied, confinement.missing
            self._tenancy.missing = confinement.missing

    def _refuse_to_start_if_unfit(self) -> None:
        # One bad GPU must not keep the others from working, unless it was asked for.
        if self._info.fault and not (self._settings.device in ("auto", "cuda") and self._device.gpu):
            raise Misconfigured(f"The device {self._device.label} does not work: {self._info.fault}")
        if self._info.warnings and self._settings.require_confinement:
            raise Misconfigured(f"GRADSERVE_REQUIRE_CONFINEMENT is set, but: {' '.join(self._info.warnings)}")
        for missing in self._info.warnings:
            log.warning("jobs are not fully confined", missing=missing)

    async def _take_jobs(self) -> None:
        """Until the slot leaves service."""
        log.info("slot ready", device=self._device.label, threads=self._device.threads)
        self._enter_and_announce(State.READY)
        if not self._station.lock.locked():
            self._sandboxes.rest()
        self._taking = asyncio.create_task(self._store.tickets.serve(self._device.pool, self._info.id, self._redeem))
        with suppress(asyncio.CancelledError):
            await self._taking
        if (serving := asyncio.current_task()) and serving.cancelling():
            raise asyncio.CancelledError

    async def _await_cure(self) -> None:
        log.error(f"The slot of {self._device.label} does not work, and takes no jobs: {self._info.fault}")
        self._enter_and_announce(State.OUT_OF_SERVICE)
        while self._info.fault:
            self._info.fault = await self._recheck()

    async def _recheck_device(self) -> str | None:
        await asyncio.sleep(self._settings.lease_seconds)
        if self._device.gpu and not driver_answers():
            # As when a container has lost its GPUs, which only a new container gets back.
            log.error("NVIDIA's driver no longer answers. The worker exits, to be started again.")
            sys.exit(1)
        await self._check_device()
        return self._info.fault

    async def _recheck_storage(self) -> str | None:
        await asyncio.sleep(RECHECK_SECONDS)
        return await storage_fault(self._store.bucket)

    async def _recheck_tenants(self) -> str | None:
        await asyncio.sleep(RECHECK_SECONDS)
        return await persist(self._tenancy.fault)

    async def _keep_announcing(self) -> None:
        while True:
            self._has_news.clear()
            await persist(self._announce)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._store.workers.announce_every):
                    await self._has_news.wait()

    async def _announce(self) -> None:
        self._info.devices = self._crew.in_service
        match self._state:
            case State.STARTING:
                await self._store.workers.expect(self._info.id)
            case State.FINISHING | State.LEAVING:
                await self._store.workers.announce(self._device.pool, self._info.model_copy(update={"fault": STOPPING}))
            case _:
                await self._store.workers.announce(self._device.pool, self._info)

    async def _keep_heeding_keys(self) -> None:
        """So that an idle slot says that it would take no job, before one comes."""
        while True:
            await asyncio.sleep(RECHECK_SECONDS)
            await self._heed_keys()

    async def _heed_keys(self) -> None:
        if (fault := await persist(self._tenancy.fault)) and not self._info.fault:
            await self._leave_service(fault, self._recheck_tenants)

    async def _redeem(self, wanted: Callable[[], bool]) -> None:
        attempts = self._store.attempts
        goes_on = await self._serve_one(attempts.claim, wanted)
        while goes_on:
            goes_on = await self._serve_one(attempts.claim_next_to_arrive, wanted)

    async def _serve_one(self, claim_next: Claiming, wanted: Callable[[], bool]) -> bool:
        """Whether to linger for another. The lock is let go between two jobs, for one that needs several devices."""
        claim = None
        try:
            async with AsyncExitStack() as holding:
                await holding.enter_async_context(self._station.lock)
                names = self._device.pool, self._info.id, self._crew.in_service
                if not await self._may_claim(wanted) or not (
                    claim := await persist_while(wanted, lambda: claim_next(*names))
                ):
                    return False
                if claim.devices > 1:
                    await holding.aclose()
                with bound_contextvars(job_id=claim.job_id, tenant=claim.tenant, attempt=claim.attempt):
                    ending = await self._attempt(claim)
                if claim.devices == 1:
                    if ending.error is not None and (
                        ending.error.code == "device_error" or self._sandboxes.none_started
                    ):
                        await self._leave_service_if_broken()
                    self._sandboxes.rest()
        except Exception:
            log.exception("a ticket failed; its job is taken back when its lease lapses", job_id=claim and claim.job_id)
            return False
        if self._tenancy.matters:  # a key may be made while it lingers
            await self._may_claim(wanted)
            return False
        return wanted()

    async def _attempt(self, claim: Claim) -> Ending:
        self._state = State.BUSY
        try:
            if fault := await persist(self._tenancy.fault):  # a key was made just as the job was claimed
                ending = Ending(error=JobFailure("worker_lost", fault, "Send the job again.").info())
                await persist(lambda: self._store.attempts.finish(claim, Progress(), ending))
                return ending
            return await Attempt(
                claim, self._station, self._crew, self._settings, self._store, lambda: self._is_stopping
            ).run()
        finally:
            self._state = State.LEAVING if self._state is State.FINISHING else State.READY

    async def _may_claim(self, wanted: Callable[[], bool]) -> bool:
        if wanted() and (fault := await storage_fault(self._store.bucket)):
            await self._leave_service(fault, self._recheck_storage)
        if fault := await persist_while(wanted, self._tenancy.fault):
            await self._leave_service(fault, self._recheck_tenants)
        return wanted()

    async def _leave_service_if_broken(self) -> None:
        """A job can say anything about the device, so only our own self-test counts against it."""
        await self._check_device()
        if self._info.fault:
            await self._leave_service(self._info.fault, self._recheck_device)

    async def _leave_service(self, fault: str, recheck: Recheck) -> None:
        self._info.fault, self._recheck = fault, recheck
        if self._taking is not None and not self._taking.cancelling():
            self._taking.cancel()
            await persist(self._announce)


@cache
def _packages() -> dict[str, str]:
    return dict(sorted((package.name, package.version) for package in distributions() if package.name))
