"""Reads the figures that the scripts keep as jobs change state. `tenant=None` means every tenant."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from redis.exceptions import RedisError

from gradserve_common.store.database import REPLY_SECONDS, Database, pairs


class Depth(NamedTuple):
    queued: int = 0
    running: int = 0
    oldest_wait_s: float = 0.0


@dataclass
class Histogram:
    counts: dict[float, int] = field(default_factory=dict)  # by upper bound: 1, 2.5 or 5 times a power of ten
    total: float = 0.0

    def count_up_to(self, bound: float) -> int:
        return sum(count for top, count in self.counts.items() if top <= bound)


@dataclass
class Figures:
    """One tenant's. Counters and histograms are keyed by their name, and then their labels' values."""

    blob_bytes: int
    result_bytes: int
    cache_bytes: int
    counters: dict[tuple[str, ...], int] = field(default_factory=dict)
    histograms: dict[tuple[str, ...], Histogram] = field(default_factory=lambda: defaultdict(Histogram))


class Metrics:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def queue(self, tenant: str | None) -> dict[str, Depth]:
        """By pool."""
        pools = {"cpu": Depth(), "cuda": Depth()}
        for (_, pool), (queued, running, waited) in (await self.lines(tenant)).items():
            others = pools[pool]
            pools[pool] = Depth(others.queued + queued, others.running + running, max(others.oldest_wait_s, waited))
        return pools

    async def lines(self, tenant: str | None) -> dict[tuple[str, str], Depth]:
        """By tenant and pool."""
        return {
            (name, pool): Depth(queued, running, float(waited))
            for name, pool, queued, running, waited in await self._database.run("queue", tenant or "")
        }

    async def figures(self, tenant: str | None) -> dict[str, Figures]:
        """By tenant."""
        answer = await self._database.run("metrics", tenant or "")
        return {name: _figures(pairs(fields), sizes) for name, fields, *sizes in answer}

    async def redis_bytes(self) -> int | None:
        """None from a Redis that does not let us ask."""
        with suppress(RedisError, OSError):
            async with asyncio.timeout(REPLY_SECONDS):
                return int((await self._database.redis.info("memory"))["used_memory"])
        return None


def _figures(fields: dict[str, str], sizes: list[int]) -> Figures:
    figures = Figures(sizes[0], sizes[1], sizes[2])
    for name, value in fields.items():
        match name.split():
            case [*series, "sum"]:
                figures.histograms[tuple(series)].total = float(value)
            case [*series, "le", bound]:
                figures.histograms[tuple(series)].counts[float(bound)] = int(value)
            case series:
                figures.counters[tuple(series)] = int(value)
    return figures
