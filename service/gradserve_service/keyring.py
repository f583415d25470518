"""Whose key is this? Answered from memory, which is kept as fresh as `store/access/keys.py` requires."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gradserve_common.listening import is_loopback
from gradserve_common.settings import Settings
from gradserve_common.store.access.keys import KEYLESS_TENANT, TRUST_SECONDS, Keys, KeyTable
from gradserve_common.store.access.sessions import Session
from gradserve_common.store.database import Database

REFRESH_SECONDS = TRUST_SECONDS * 0.6

Credential = str | Session  # a key itself, or what a browser got for it


class Keyring:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._keys = Keys(database, settings.tenants_by_key)
        self._table: KeyTable | None = None
        self._trusted_until = 0.0
        self._has_seeded = False
        # Never unset, so that a Redis that loses its data does not open the service.
        self._closed = bool(settings.api_keys) or not is_loopback(settings.host)
        self._watched: dict[asyncio.Timeout, tuple[Credential, str]] = {}

    @property
    def keyless(self) -> bool:
        """As far as was last heard, if anything has been."""
        return self._table is not None and not self._closed

    async def tenant_of(self, key: Credential) -> str | None:
        """None if the key admits no one. A keyless service admits anyone. Raises `DatabaseDown` if it cannot tell."""
        if time.monotonic() >= self._trusted_until:
            await self._read()
        return self._look_up(key)

    async def id_of(self, key: str) -> str | None:
        """None unless this is a key that admits someone."""
        found = (await self._read()).find(key)
        return found.id if found else None

    @contextmanager
    def watch(self, key: Credential, tenant: str, cutoff: asyncio.Timeout) -> Iterator[None]:
        """Expire `cutoff` as soon as `key` no longer admits `tenant`."""
        self._watched[cutoff] = key, tenant
        try:
            yield
        finally:
            self._watched.pop(cutoff, None)

    async def refresh(self) -> None:
        table = await self._read()
        if not self._has_seeded or self._keys.lacks_seeds(table):
            await self._keys.store_seeds(replace=not self._has_seeded)
            self._has_seeded = True

    async def _read(self) -> KeyTable:
        until = time.monotonic() + TRUST_SECONDS  # from before the question, however late the answer
        table = await self._keys.read(self._table)
        if until > self._trusted_until:
            changed, self._table, self._trusted_until = table is not self._table, table, until
            self._closed |= table.closed
            if changed:
                self._cut_off()
        return table

    def _look_up(self, key: Credential) -> str | None:
        if not self._closed:
            return KEYLESS_TENANT
        if self._table is None:
            return None
        if isinstance(key, str):
            return self._table.tenant_of(key)
        found = self._table.usable.get(key.key_id)
        return found.tenant if found else None

    def _cut_off(self) -> None:
        for cutoff, (key, tenant) in list(self._watched.items()):
            if self._look_up(key) != tenant:
                del self._watched[cutoff]
                cutoff.reschedule(0)
