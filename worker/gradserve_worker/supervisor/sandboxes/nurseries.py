"""A slot's nurseries: processes that have imported one tenant's libraries, have run none of its code, and fork."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gradserve_worker.supervisor.sandboxes.spares import START_SECONDS, Spares, once_ready
from gradserve_worker.supervisor.sandboxes.zygote import Nursery, Zygote, ZygoteGone

MAX_NURSERIES = 3  # each holds its libraries' memory, up to some hundreds of MiB


class Libraries(NamedTuple):
    tenant: str
    imports: tuple[str, ...]


class Nurseries:
    def __init__(self, zygote: Callable[[], Zygote]) -> None:
        self._zygote = zygote
        # The one used last is at the end. None stands for libraries that leave a process unfit to fork.
        self._started: dict[Libraries, asyncio.Task[Spares | None]] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def start(self, libraries: Libraries) -> asyncio.Task[Spares | None]:
        """Call it between jobs, since a nursery that makes way takes its sandboxes with it."""
        known = self._started.pop(libraries, None)
        if known and known.done() and (spares := known.result()) and not spares.forker.alive:
            self._close(known)
            known = None
        self._started[libraries] = known or asyncio.create_task(self._start(libraries))
        while len(self._started) > MAX_NURSERIES:
            self._close(self._started.pop(next(iter(self._started))))
        return self._started[libraries]

    async def spares_with(self, libraries: Libraries) -> Spares | None:
        """Until that nursery is ready, or if it never is, one that lacks only some modules of its packages will do."""
        starting = self.start(libraries)
        if starting.done() and starting.result():
            return starting.result()
        for (tenant, imports), other in reversed(self._started.items()):
            is_a_start = (tenant, imports) == (libraries.tenant, libraries.imports[: len(imports)])
            will_do = is_a_start and _packages(imports) == _packages(libraries.imports)
            if will_do and other.done() and (spares := other.result()) and spares.forker.alive:
                return spares
        return await asyncio.shield(starting)

    def drop(self) -> None:
        while self._started:
            self._close(self._started.popitem()[1])

    async def close(self) -> None:
        self.drop()
        await asyncio.gather(*self._closing)

    async def _start(self, libraries: Libraries) -> Spares | None:
        with suppress(ZygoteGone):
            zygote = self._zygote()
            if process := await once_ready(await zygote.fork(imports=libraries.imports), START_SECONDS):
                spares = Spares(Nursery(process, zygote.max_log_bytes))
                spares.restock()
                return spares
        return None

    def _close(self, starting: asyncio.Task[Spares | None]) -> None:
        async def close() -> None:
            starting.cancel()
            await asyncio.wait([starting])
            if not starting.cancelled() and (spares := starting.result()):
                await spares.close()

        closing = asyncio.create_task(close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)


def _packages(imports: tuple[str, ...]) -> set[str]:
    return {name.partition(".")[0] for name in imports}
