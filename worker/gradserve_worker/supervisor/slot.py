"""One device, serving one job at a time."""

import asyncio
import os
import platform
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions

import structlog

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.records import WorkerInfo
from gradserve_common.settings import Misconfigured, Settings
from gradserve_common.store import Store
from gradserve_common.store.database import DatabaseDown, persist
from gradserve_worker.messages import Done, Probe
from gradserve_worker.supervisor.attempt import Attempt
from gradserve_worker.supervisor.devices import Device
from gradserve_worker.supervisor.sandboxes import START_SECONDS, Sandboxes

log = structlog.get_logger()


class Slot:
    def __init__(self, device: Device, settings: Settings, store: Store) -> None:
        self._device, self._settings, self._store = device, settings, store
        self._sandboxes = Sandboxes(device, settings)
        self._info = WorkerInfo(
            id=f"{socket.gethostname()}-{os.getpid()}-{os.urandom(2).hex()}",
            device=device.label,
            device_name=device.name,
            threads=device.threads,
            memory_mib=device.memory_mib,
            device_memory_mib=device.gpu.memory_mib if device.gpu else None,
            python=platform.python_version(),
            packages=_packages(),
        )

    async def serve(self) -> None:
        """Until cancelled, which lets the job in hand finish."""
        try:
            if fault := await self._probe():
                message = f"The device {self._device.label} does not work: {fault}"
                if self._settings.device == "auto" and self._device.gpu:
                    log.error(message + " Its slot takes no jobs.")
                    return
                raise Misconfigured(message)
            await self._sandboxes.stock()
            log.info("slot ready", slot=self._info.id, device=self._device.label, threads=self._device.threads)
            announcing = asyncio.create_task(self._announce())
            try:
                await self._store.tickets.serve(self._device.pool, self._info.id, self._redeem)
            finally:
                announcing.cancel()
                with suppress(DatabaseDown):
                    await self._store.workers.withdraw(self._device.pool, self._info.id)
        finally:
            await self._sandboxes.close()

    async def _probe(self) -> str | None:
        """What is wrong with the device, if a convolution and its backward do not run on it."""
        try:
            sandbox = await self._sandboxes.take(None)
        except JobFailure:
            return "no sandbox starts. Check that `python -c 'import torch'` works."
        try:
            async with asyncio.timeout(START_SECONDS):
                await sandbox.link.send(Probe())
                answer = await sandbox.link.receive()
            return answer.error.message if isinstance(answer, Done) and answer.error else None
        except (EOFError, TimeoutError):
            return f"a trial convolution crashed or hung. {sandbox.output.content().decode(errors='replace')}"
        finally:
            sandbox.retire()

    async def _announce(self) -> None:
        while True:
            await persist(lambda: self._store.workers.announce(self._device.pool, self._info))
            await asyncio.sleep(self._store.workers.announce_every)

    async def _redeem(self, wanted: Callable[[], bool]) -> None:
        attempts, names = self._store.attempts, (self._device.pool, self._info.id)
        try:
            claim = await persist(lambda: attempts.claim(*names))
            while claim is not None:
                await Attempt(claim, self._device, self._settings, self._store, self._sandboxes).run()
                claim = await persist(lambda: attempts.claim_next_to_arrive(*names)) if wanted() else None
        except Exception:
            log.exception("a ticket failed; its job is taken back when its lease lapses")


@cache
def _packages() -> dict[str, str]:
    return dict(sorted((package.name, package.version) for package in distributions() if package.name))
