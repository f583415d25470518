"""Has Redis sync its append-only file, for those who must know that a change would outlast a power cut.

Redis has no command for that. `appendfsync always` makes every job wait for the disk three times, and under `everysec`
the next sync is a second away. So our own Redis runs with `no`, and is switched to `always` for one write.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from redis.exceptions import ResponseError

from gradserve_common.store.database import REPLY_SECONDS, Database, pairs
from gradserve_common.store.errors import DatabaseDown

Ask = Callable[..., Awaitable[list[Any]]]

# In a Redis's configuration, this lets us change its `appendfsync`. It does nothing else while syslog is off.
CONSENT_OPTION, CONSENT = "syslog-ident", "gradserve"
SWITCHED = "gs:syncing"  # exists while `always` is our doing
WAIT_MILLISECONDS, BLIND_WAIT_MILLISECONDS = 10_000, 3000
SYNC_INTERVAL_SECONDS, POLL_SECONDS, GIVE_UP_SECONDS = 1.05, 0.005, 600


def may_switch(options: Mapping[str, str], *, switched: bool = False) -> bool:
    policy = options.get("appendfsync")
    return options.get(CONSENT_OPTION) == CONSENT and (policy == "no" or (policy == "always" and switched))


class RedisLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._turn = asyncio.Lock()
        self._begun = self._done = 0
        self._no_use_until = 0.0

    async def sync(self) -> None:
        """Return once all that Redis has done so far is on its disk, if it offers a way. Callers share a sync."""
        needed = self._begun + 1
        try:
            async with asyncio.timeout(REPLY_SECONDS), self._turn:
                if self._done < needed:
                    self._begun += 1
                    async with self._connection() as ask:
                        await self._have_synced(ask)
                    self._done = self._begun
        except TimeoutError:
            raise DatabaseDown(f"no answer in {REPLY_SECONDS} s") from None

    async def switch_back(self) -> None:
        """A process that died in mid-sync has left every write waiting for the disk."""
        async with self._connection() as ask:
            (switched,) = await ask(("EXISTS", SWITCHED))
        if switched:
            await self.sync()

    async def _have_synced(self, ask: Ask) -> None:
        switched, *found = await ask(
            ("EXISTS", SWITCHED), ("CONFIG", "GET", "append*"), ("CONFIG", "GET", CONSENT_OPTION)
        )
        options: dict[str, str] = {}
        for answer in found:
            if not isinstance(answer, ResponseError):  # a hosted Redis hides CONFIG
                options |= answer if isinstance(answer, dict) else pairs(answer)
        if options.get("appendonly") == "no":
            return
        if may_switch(options, switched=bool(switched)):
            await _switch(ask)
        elif options.get("appendfsync") in ("everysec", None) and time.monotonic() >= self._no_use_until:
            await self._wait(ask, is_due="appendfsync" in options)

    async def _wait(self, ask: Ask, *, is_due: bool) -> None:
        """For the next sync of `everysec`. WAITAOF counts only its own connection's writes, which follow all others."""
        if (await _persistence(ask)).get("aof_enabled") == "0":
            return
        begun_by = time.monotonic() + SYNC_INTERVAL_SECONDS
        patience = WAIT_MILLISECONDS if is_due else BLIND_WAIT_MILLISECONDS
        written, answer = await ask(("SET", "gs:synced", 1, "PX", WAIT_MILLISECONDS), ("WAITAOF", 1, 0, patience))
        _raise_any([written])
        if not isinstance(answer, ResponseError) and not answer[0]:
            if is_due:
                raise DatabaseDown(f"it has not synced its log in {patience // 1000} s")
            self._no_use_until = time.monotonic() + GIVE_UP_SECONDS  # it seems never to sync
            return
        # Before 7.2 there is no WAITAOF, and Valkey 9.1 answers it before it has synced. So see the interval out too.
        await asyncio.sleep(begun_by - time.monotonic())
        idle_looks = 0
        while idle_looks < 2:  # a sync that an earlier one has held up begins only after the first
            if (await _persistence(ask)).get("aof_pending_bio_fsync", "0") == "0":
                idle_looks += 1
            else:
                idle_looks = 0
                await asyncio.sleep(POLL_SECONDS)

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Ask]:
        """Gives a way to send several commands at once. An answer may be a `ResponseError`."""

        async def answer() -> Any:
            try:
                return await connection.read_response()
            except ResponseError as error:
                return error

        async def ask(*commands: tuple[Any, ...]) -> list[Any]:
            await connection.send_packed_command(connection.pack_commands(commands))
            return [await answer() for _ in commands]

        async with self._database.connection() as connection:
            yield ask


async def _switch(ask: Ask) -> None:
    """Under `always` Redis syncs before it answers. WATCH lets only the last of several processes switch back."""
    switch = ("CONFIG", "SET", "appendfsync")
    _raise_any(await ask(("MULTI",), (*switch, "always"), ("SET", SWITCHED, 1), ("EXEC",), ("WATCH", SWITCHED)))
    _raise_any(await ask(("MULTI",), (*switch, "no"), ("DEL", SWITCHED), ("EXEC",)))


async def _persistence(ask: Ask) -> dict[str, str]:
    (text,) = await ask(("INFO", "persistence"))
    return {} if isinstance(text, ResponseError) else dict(re.findall(r"(\w+):(\w+)", str(text)))


def _raise_any(answers: list[Any]) -> None:
    for answer in answers:
        if isinstance(answer, ResponseError):
            raise answer
        if isinstance(answer, list):
            _raise_any(answer)
