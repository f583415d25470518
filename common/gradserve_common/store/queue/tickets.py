"""Delivery of work to slots, by pydocket, which no other module imports.

A ticket names no job: it entitles one slot to claim whichever job's turn it is. A spare ticket finds nothing
and ends, so the only rule is that a pool has a ticket for each queued job: one in the stream, or one that an
idle slot has kept.

pydocket's lease is on the ticket. A job has one of its own, since pydocket neither tells a worker that it has lost
its lease nor keeps it from finishing, and does not count redeliveries.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from datetime import timedelta
from typing import Literal, Self, get_args

from docket import Docket, Worker
from redis.exceptions import RedisError, ResponseError

from gradserve_common.store.database import REPLY_SECONDS
from gradserve_common.store.errors import DatabaseDown

Pool = Literal["cpu", "cuda"]
TASK = "ticket"

# pydocket prints a traceback twice a second while Redis is away; we say that once, ourselves.
logging.getLogger("docket").setLevel(logging.CRITICAL)


async def ticket() -> None:
    """Stands for the task in a process that only adds it."""


class Tickets:
    def __init__(self, url: str, lease_seconds: float) -> None:
        self._url, self._lease = url, timedelta(seconds=lease_seconds)
        self._dockets = {pool: self._docket(pool) for pool in get_args(Pool)}
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        for docket in self._dockets.values():
            docket.register(ticket, [TASK])
            await self._stack.enter_async_context(docket)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def add(self, pool: str) -> None:
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                await self._dockets[pool].add(TASK, key=os.urandom(12).hex())()
        except (RedisError, OSError) as error:
            raise DatabaseDown(str(error)) from error

    async def waiting(self, pool: str) -> int:
        """How many tickets no slot has taken yet."""
        docket = self._dockets[pool]
        try:
            async with asyncio.timeout(REPLY_SECONDS), docket.redis() as redis:
                issued = await redis.xlen(docket.stream_key)
                try:
                    taken = (await redis.xpending(docket.stream_key, docket.worker_group_name))["pending"]
                except ResponseError:  # no slot has joined yet
                    taken = 0
        except (RedisError, OSError) as error:
            raise DatabaseDown(str(error)) from error
        return int(issued - taken)

    async def serve(self, pool: Pool, slot: str, redeem: Callable[[Callable[[], bool]], Awaitable[None]]) -> None:
        """Call `redeem` for one ticket at a time, with a way to ask whether more work is wanted.

        Cancelling this waits for the call in hand.
        """
        serving = asyncio.current_task()
        assert serving is not None

        async def ticket() -> None:
            await redeem(lambda: not serving.cancelling())

        async with self._docket(pool) as docket:
            docket.register(ticket, [TASK])
            worker = Worker(
                docket,
                name=slot,
                concurrency=1,
                redelivery_timeout=self._lease,
                reconnection_delay=timedelta(seconds=0.5),
                scheduling_resolution=timedelta(seconds=30),  # no ticket is ever scheduled for later
                schedule_automatic_tasks=False,
            )
            # pydocket can swallow a cancellation that comes as Redis goes. Leaving this block stops it all the same.
            async with worker:
                running = asyncio.create_task(worker.run_forever())
                try:
                    await asyncio.shield(running)
                finally:
                    running.cancel()

    def _docket(self, pool: str) -> Docket:
        return Docket(f"gs:tickets:{pool}", self._url, execution_ttl=timedelta(0))
