"""Deadlines that count only the time in which this process has run."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

STEP_SECONDS = 1.0


@asynccontextmanager
async def patience(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but a suspension of any length counts as one step."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def step(left: float) -> None:
        nonlocal timer
        if left > 0:
            timer = loop.call_later(min(left, STEP_SECONDS), step, left - STEP_SECONDS)
        else:
            deadline.reschedule(0)

    async with asyncio.timeout(None) as deadline:
        timer = loop.call_later(min(seconds, STEP_SECONDS), step, seconds - STEP_SECONDS)
        try:
            yield
        finally:
            timer.cancel()
