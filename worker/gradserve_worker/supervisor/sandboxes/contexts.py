"""A slot's processes that have started CUDA. Starting it is slow, so spares do that before a job needs them."""

import asyncio

from gradserve_worker.supervisor.machine.gpus import Gpu, can_hold_a_spare
from gradserve_worker.supervisor.sandboxes.handle import Sandbox
from gradserve_worker.supervisor.sandboxes.spares import START_SECONDS, Spares, Starting, collect, discard, once_ready

EXIT_SECONDS = 30


class Contexts:
    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self._ahead: dict[Starting, Spares] = {}  # oldest first, each with where it came from
        self._planning: asyncio.Task[None] | None = None
        # The ends of the processes that hold the GPU's memory, and of those among them that were given a job.
        self._holders: set[asyncio.Future[int | None]] = set()
        self._used: set[asyncio.Future[int | None]] = set()
        self.had_a_spare = False  # beside the present job

    async def take(self, spares: Spares, *, blocking: bool, alone: bool) -> Sandbox | None:
        """A sandbox that has run no job, with its device started."""
        if alone:
            await self.vacate()
        await self.await_exits()
        sandbox = None
        if ahead := self._ahead_from(spares):
            del self._ahead[ahead[0]]
            sandbox = await collect(ahead[0])
        sandbox = sandbox or await self._start(spares, blocking=blocking)
        self.had_a_spare = bool(self._ahead)
        return sandbox and self.note_used(sandbox)

    async def await_exits(self) -> None:
        """Of those that have had a job. A GPU's memory is free only once the process that held it has exited."""
        if self._used:
            await asyncio.wait(self._used, timeout=EXIT_SECONDS)

    def note_used(self, sandbox: Sandbox) -> Sandbox:
        self._note(sandbox, self._holders, self._used)
        return sandbox

    def start_ahead(self, spares: Spares, count: int, *, after: float = 0) -> None:
        """Have so many of these spares start CUDA, in place of any others, if that takes memory from nobody else."""

        async def plan(gpu: Gpu) -> None:
            await asyncio.sleep(after)
            if await asyncio.to_thread(can_hold_a_spare, gpu, len(self._holders)):
                for other in self._ahead.keys() - self._ahead_from(spares):
                    del self._ahead[other]
                    _cancel(other)
                while len(self._ahead) < count:
                    self._ahead[asyncio.create_task(self._start(spares, ahead=True))] = spares
                self.had_a_spare = True

        self.stop_planning()
        if self._gpu and len(self._ahead_from(spares)) < count:
            self._planning = asyncio.create_task(plan(self._gpu))

    def stop_planning(self) -> None:
        if self._planning:
            self._planning.cancel()
            self._planning = None

    def drop(self) -> None:
        self.stop_planning()
        while self._ahead:
            _cancel(self._ahead.popitem()[0])
        self.had_a_spare = False

    async def vacate(self) -> None:
        self.drop()
        if self._holders:
            await asyncio.wait(self._holders, timeout=EXIT_SECONDS)

    def _ahead_from(self, spares: Spares) -> list[Starting]:
        return [starting for starting, origin in self._ahead.items() if origin is spares]

    async def _start(self, spares: Spares, *, blocking: bool = False, ahead: bool = False) -> Sandbox | None:
        sandbox = await spares.take()
        if sandbox is None or not (self._gpu or blocking):
            return sandbox
        self._note(sandbox, self._holders)
        await sandbox.start_device(blocking=blocking, ahead=ahead)
        return await once_ready(sandbox, START_SECONDS)

    def _note(self, sandbox: Sandbox, *groups: set[asyncio.Future[int | None]]) -> None:
        if not self._gpu:
            return
        for ends in groups:
            ends.add(sandbox.exited)
            sandbox.exited.add_done_callback(ends.discard)


def _cancel(starting: Starting) -> None:
    starting.cancel()  # at once, so that it takes no spare and orders no more
    discard(starting)
