"""A slot's supply of sandboxes: one kept warm for the code that it last ran, and spares that have run nothing."""

import asyncio
from collections import deque
from collections.abc import Hashable
from contextlib import suppress

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.settings import Settings
from gradserve_worker.messages import Tidy
from gradserve_worker.supervisor.devices import Device
from gradserve_worker.supervisor.gpus import Gpu, can_hold_a_spare
from gradserve_worker.supervisor.heap import Outline
from gradserve_worker.supervisor.sandbox import Sandbox
from gradserve_worker.supervisor.zygote import Zygote, ZygoteGone

SPARES = 2  # one for new code, and one for the job after it, should that code crash
START_SECONDS = 120
CLEAN_UP_SECONDS = 5
EXIT_SECONDS = 30
REST_SECONDS = 0.2  # longer than the gaps in a loop of jobs, which its warm sandbox serves
# Forking takes a core for some milliseconds, in which a small job would rather be answered.
RESTOCK_AFTER_SECONDS = 0.05


class Sandboxes:
    def __init__(self, device: Device, settings: Settings) -> None:
        self._device, self._settings = device, settings
        self._zygote = Zygote(device, settings)
        self._spares: deque[asyncio.Task[Sandbox | None]] = deque()
        self._warm: tuple[Hashable, asyncio.Task[Sandbox | None]] | None = None
        self._restocking: asyncio.TimerHandle | None = None
        self._idling: asyncio.TimerHandle | None = None
        # On a GPU: one spare that has started CUDA, the wait for a time to start it, and the ends of those handed out.
        self._started_spare: asyncio.Task[Sandbox | None] | None = None
        self._resting: asyncio.Task[None] | None = None
        self._exits: set[asyncio.Future[int | None]] = set()

    @property
    def spare_holds_gpu_memory(self) -> bool:
        return self._started_spare is not None

    async def take(self, owner: Hashable | None, outline: Outline | None = None, *, blocking: bool = False) -> Sandbox:
        """A clean sandbox with its device started: `owner`'s warm one, or else one that has run no job."""
        self._end_rest()
        if self._warm and self._warm[0] == owner:
            (_, cleaning), self._warm = self._warm, None
            if (sandbox := await _collect(cleaning)) and await _fitted(sandbox, outline):
                return sandbox
        await self._vacate()
        if self._started_spare and not blocking:
            starting, self._started_spare = self._started_spare, None
            if sandbox := await _collect(starting):
                return self._handed_out(sandbox)
        for _ in range(SPARES + 2):
            await self._revive_zygote()
            if sandbox := await self._next_spare(blocking=blocking):
                return self._handed_out(sandbox)
        raise JobFailure("internal", "The worker could not start a sandbox.", "The worker's log has the cause.")

    async def start_afresh(self, *, confined: bool = True) -> Sandbox | None:
        """For our own probe, never for a job. All others go, since the device may have changed under them."""
        self._drop_spares()
        await self._vacate()
        await self._revive_zygote()
        sandbox = await self._start(confined=confined)
        return sandbox and self._handed_out(sandbox)

    def rest(self) -> None:
        """The slot has no job. If none comes soon, a spare starts CUDA for the next that needs a new sandbox."""
        self._end_rest()
        if self._device.gpu and self._started_spare is None:
            self._resting = asyncio.create_task(self._start_ahead(self._device.gpu))

    def keep(self, sandbox: Sandbox, owner: Hashable) -> None:
        """Keep it for `owner`'s next job, if it finds itself clean."""
        self._warm = owner, asyncio.create_task(_once_ready(sandbox, CLEAN_UP_SECONDS))
        if self._idling:
            self._idling.cancel()
        self._idling = asyncio.get_running_loop().call_later(self._settings.sandbox_idle_seconds, self._drop_warm)

    async def stock(self) -> None:
        self._restock()
        await asyncio.wait(self._spares)

    async def close(self) -> None:
        self._drop_warm()
        self._drop_spares()
        await self._zygote.close()

    async def _start_ahead(self, gpu: Gpu) -> None:
        await asyncio.sleep(REST_SECONDS)
        if await asyncio.to_thread(can_hold_a_spare, gpu, len(self._exits)):
            self._started_spare = asyncio.create_task(self._next_spare())

    def _end_rest(self) -> None:
        if self._resting:
            self._resting.cancel()
            self._resting = None

    def _handed_out(self, sandbox: Sandbox) -> Sandbox:
        if self._device.gpu:
            self._exits.add(sandbox.exited)
            sandbox.exited.add_done_callback(self._exits.discard)
        return sandbox

    async def _vacate(self) -> None:
        """A GPU's memory is free only once the process that held it has exited."""
        self._drop_warm()
        if self._exits:
            await asyncio.wait(self._exits, timeout=EXIT_SECONDS)

    async def _revive_zygote(self) -> None:
        if not self._zygote.alive:
            await self._zygote.close()
            self._zygote = Zygote(self._device, self._settings)

    async def _next_spare(self, *, blocking: bool = False) -> Sandbox | None:
        if not self._spares:
            self._restock()
        sandbox = await _collect(self._spares.popleft())
        if sandbox and self._restocking is None:
            self._restocking = asyncio.get_running_loop().call_later(RESTOCK_AFTER_SECONDS, self._restock)
        if sandbox is None or not (self._device.gpu or blocking):
            return sandbox
        await sandbox.start_device(blocking=blocking)
        return await _once_ready(sandbox, START_SECONDS)

    def _drop_spares(self) -> None:
        self._end_rest()
        if self._restocking:
            self._restocking.cancel()
            self._restocking = None
        if self._started_spare:
            self._started_spare.cancel()  # at once, so that it takes no spare and orders no more
            _discard(self._started_spare)
            self._started_spare = None
        while self._spares:
            _discard(self._spares.pop())

    def _restock(self) -> None:
        if self._restocking:
            self._restocking.cancel()
            self._restocking = None
        while len(self._spares) < SPARES:
            self._spares.append(asyncio.create_task(self._start()))

    async def _start(self, *, confined: bool = True) -> Sandbox | None:
        with suppress(ZygoteGone):
            return await _once_ready(await self._zygote.fork(confined=confined), START_SECONDS)
        return None

    def _drop_warm(self) -> None:
        if self._warm:
            _discard(self._warm[1])
            self._warm = None


async def _once_ready(sandbox: Sandbox, within: float) -> Sandbox | None:
    ready = False
    try:
        ready = await sandbox.ready(within)
    finally:
        if not ready:
            sandbox.retire()
    return sandbox if ready else None


async def _fitted(sandbox: Sandbox, outline: Outline | None) -> Sandbox | None:
    """What an unlike job has left on its heap must count towards no limit and no peak."""
    if not sandbox.holds_heap or (outline and sandbox.heap.serves(outline)):
        return sandbox
    with suppress(EOFError, OSError):
        await sandbox.link.send(Tidy())
    return await _once_ready(sandbox, CLEAN_UP_SECONDS)


async def _collect(starting: asyncio.Task[Sandbox | None]) -> Sandbox | None:
    """The sandbox, unless it has died while it waited."""
    try:
        sandbox = await starting
    except asyncio.CancelledError:
        _discard(starting)
        raise
    if sandbox and sandbox.exited.done():
        sandbox.retire()
        return None
    return sandbox


def _discard(starting: asyncio.Task[Sandbox | None]) -> None:
    def retire(task: asyncio.Task[Sandbox | None]) -> None:
        if not task.cancelled() and (sandbox := task.result()):
            sandbox.retire()

    starting.add_done_callback(retire)
    # Not at once: a task that is cancelled before its first step never reaches its `finally`.
    asyncio.get_running_loop().call_soon(starting.cancel)
