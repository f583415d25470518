"""Sandboxes that are forked ahead of need, and have run no job."""

import asyncio
from collections import deque
from contextlib import suppress

from gradserve_common.liveness import is_stopped
from gradserve_worker.messages import Rank
from gradserve_worker.supervisor.sandboxes.handle import Sandbox
from gradserve_worker.supervisor.sandboxes.zygote import Forker, ZygoteGone

SPARES = 2  # a `remote` call and its backward, or a job that crashes and the job after it
START_SECONDS = 120
# Forking takes a core for some milliseconds, in which a small job would rather be answered.
RESTOCK_AFTER_SECONDS = 0.05

Starting = asyncio.Task[Sandbox | None]


class Spares:
    """Those of one zygote or nursery."""

    def __init__(self, forker: Forker) -> None:
        self.forker = forker
        self._spares: deque[Starting] = deque()
        self._restocking: asyncio.TimerHandle | None = None

    async def take(self) -> Sandbox | None:
        if not self._spares:
            self.restock()
        sandbox = await collect(self._spares.popleft())
        if sandbox and self._restocking is None:
            self._restocking = asyncio.get_running_loop().call_later(RESTOCK_AFTER_SECONDS, self.restock)
        return sandbox

    async def stock(self) -> None:
        self.restock()
        await asyncio.wait(self._spares)

    def restock(self) -> None:
        self._stop_restocking()
        while len(self._spares) < SPARES:
            self._spares.append(asyncio.create_task(self.start()))

    async def start(self, *, confined: bool = True) -> Sandbox | None:
        with suppress(ZygoteGone):
            return await once_ready(await self.forker.fork(confined=confined), START_SECONDS)
        return None

    def drop(self) -> None:
        self._stop_restocking()
        while self._spares:
            discard(self._spares.pop())

    async def close(self) -> None:
        self.drop()
        await self.forker.close()

    def _stop_restocking(self) -> None:
        if self._restocking:
            self._restocking.cancel()
            self._restocking = None


class OneRank(Spares):
    """A rank joins its peers before it is confined, so it cannot be forked ahead."""

    def __init__(self, forker: Forker, rank: Rank, meeting_place: int) -> None:
        super().__init__(forker)
        self._rank, self._meeting_place = rank, meeting_place

    async def take(self) -> Sandbox | None:
        with suppress(ZygoteGone):
            sandbox = await self.forker.fork(rank=self._rank, meeting_place=[self._meeting_place])
            return await once_ready(sandbox, START_SECONDS)
        return None


async def once_ready(sandbox: Sandbox, within: float) -> Sandbox | None:
    ready = False
    try:
        ready = await sandbox.ready(within)
    finally:
        if not ready:
            sandbox.retire()
    return sandbox if ready else None


async def collect(starting: Starting) -> Sandbox | None:
    """The sandbox, unless it has died or been stopped while it waited."""
    try:
        sandbox = await starting
    except asyncio.CancelledError:
        discard(starting)
        raise
    if sandbox and (sandbox.exited.done() or is_stopped(sandbox.pid)):
        sandbox.retire()
        return None
    return sandbox


def discard(starting: Starting) -> None:
    def retire(task: Starting) -> None:
        if not task.cancelled() and (sandbox := task.result()):
            sandbox.retire()

    starting.add_done_callback(retire)
    # Not at once: a task that is cancelled before its first step never reaches its `finally`.
    asyncio.get_running_loop().call_soon(starting.cancel)
