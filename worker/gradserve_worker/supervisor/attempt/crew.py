"""A worker's devices of one type, and how a job that needs several gets them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.supervisor.machine.devices import Device
from gradserve_worker.supervisor.sandboxes.pool import Sandboxes


@dataclass(frozen=True, eq=False)
class Station:
    """What a job needs of a slot. Whoever holds `lock` may claim a job for it, or run one on it."""

    slot_id: str
    device: Device
    sandboxes: Sandboxes
    is_in_service: Callable[[], bool]
    check_device: Callable[[], Awaitable[None]]  # takes it out of service if that is broken
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Crew:
    """One job gathers at a time, and holds nothing before its turn, so two cannot deadlock.

    Each lock goes to whoever asked first, so small jobs cannot starve one that gathers.
    """

    def __init__(self) -> None:
        self.stations: list[Station] = []
        self._gathering = asyncio.Lock()

    @property
    def in_service(self) -> int:
        return sum(station.is_in_service() for station in self.stations)

    @asynccontextmanager
    async def gathered(self, count: int, first: Station) -> AsyncIterator[list[Station]]:
        """The first so many to be free."""
        held: list[Station] = []
        try:
            async with self._gathering:
                await self._gather(held, count, sorted(self.stations, key=lambda station: station is not first))
            yield held
        finally:
            for station in held:
                station.sandboxes.rest()
                station.lock.release()

    async def _gather(self, held: list[Station], count: int, stations: list[Station]) -> None:
        asking = {asyncio.create_task(station.lock.acquire()): station for station in stations}
        try:
            while len(held) < count:
                if len(held) + sum(station.is_in_service() for station in asking.values()) < count:
                    message = f"The job needs {count} devices, and its worker no longer has so many in service."
                    raise JobFailure("worker_lost", message, "See /v1/workers for why, then send the job again.")
                await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
                for ask in [ask for ask in asking if ask.done()]:
                    station = asking.pop(ask)
                    if len(held) < count and station.is_in_service():
                        held.append(station)
                    else:
                        station.lock.release()
        finally:
            for ask, station in asking.items():
                if not ask.cancel():
                    station.lock.release()
