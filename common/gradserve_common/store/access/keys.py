"""API keys, of which Redis has only hashes.

A service trusts what it has read for `TRUST_SECONDS`, and a change does not return until that long after it was
stored. So a change holds on every service by the time it is reported, and no request waits for Redis to check its key.

A seed is a key in a service's own settings. It works there alone, and is stored only to be listed and revoked.
"""

import asyncio
import hashlib
import hmac
import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain

from pydantic import BaseModel, Field

from gradserve_common.protocol.errors import Refusal
from gradserve_common.settings import TENANT, Misconfigured, Settings
from gradserve_common.store.database import RETRY_SECONDS, Database, pairs
from gradserve_common.store.errors import DatabaseDown
from gradserve_common.store.redis_log import RedisLog

VERSION = 1
KEYLESS_TENANT = "default"
TRUST_SECONDS = 0.4
CLOCK_RATE_MARGIN = 1.05
ID_DIGITS = 12
START_SECONDS = 15


class Key(BaseModel):
    version: int = VERSION
    tenant: str
    hash: str = Field(repr=False)
    seeded: bool
    created_at: datetime = Field(default_factory=lambda: _now())
    revoked_at: datetime | None = None

    @property
    def id(self) -> str:
        return self.hash[:ID_DIGITS]


@dataclass(frozen=True)
class KeyTable:
    """The keys at one moment, each by its id."""

    revision: str
    stored: Mapping[str, Key]
    usable: Mapping[str, Key]
    closed: bool  # a key is needed, even if every one has been revoked

    def find(self, secret: str) -> Key | None:
        return _find(secret, self.usable)

    def tenant_of(self, secret: str) -> str | None:
        key = self.find(secret)
        return key.tenant if key else None


class Keys:
    def __init__(self, database: Database, tenants_by_seed: Mapping[str, str]) -> None:
        self._database = database
        seeds = (Key(tenant=tenant, hash=_hash(seed), seeded=True) for seed, tenant in tenants_by_seed.items())
        self._seeds = {key.id: key for key in seeds}

    async def read(self, known: KeyTable | None = None) -> KeyTable:
        """With `known`, this costs the same however many keys there are, unless one has changed."""
        answer = await self._database.run("keys_read", known.revision if known else "unknown")
        if known and answer is None:
            return known
        records = pairs(answer)
        revision = records.pop("revision", "")
        parsed = (json.loads(record) for record in records.values())
        # A newer gradserve's key may have limits that we do not know of. It admits no one here, nor does its seed.
        stored = {key.id: key for key in (Key(**fields) for fields in parsed if fields["version"] == VERSION)}
        lasting = records.keys() - {key.id for key in stored.values() if key.seeded and not key.revoked_at}
        usable = {id: key for id, key in self._seeds.items() if id not in lasting}
        usable |= {id: key for id, key in stored.items() if not key.seeded and not key.revoked_at}
        return KeyTable(revision, stored, usable, closed=bool(self._seeds or lasting))

    async def all(self) -> list[Key]:
        """Oldest first, the revoked among them."""
        keys = {**self._seeds, **(await self.read()).stored}
        return sorted(keys.values(), key=lambda key: key.created_at)

    async def create(self, tenant: str) -> tuple[str, Key]:
        """The key itself, which cannot be had again, and its record."""
        if not TENANT.fullmatch(tenant):
            rule = "up to 64 ASCII letters, digits, '-' and '_', and start with a letter or a digit"
            raise Refusal("invalid_request", f"TENANT: this name cannot be a tenant's. Use {rule}.")
        tenants = {KEYLESS_TENANT, *(key.tenant for key in await self.all())}
        if tenant not in tenants and (twins := [name for name in tenants if name.lower() == tenant.lower()]):
            raise Refusal(
                "conflict",
                f"The tenant {twins[0]!r} differs from {tenant!r} only in case, so on some disks they would share a "
                f"folder. Use {twins[0]!r}, or another name.",
            )
        secret = new_secret()
        key = Key(tenant=tenant, hash=_hash(secret), seeded=False)
        await self._write(key)
        return secret, key

    async def revoke(self, id_or_secret: str) -> Key:
        keys = {key.id: key for key in await self.all()}
        key = keys.get(id_or_secret) or _find(id_or_secret, keys)
        if key is None:  # not quoted, since it may be a key
            raise Refusal("not_found", "There is no such key, and no key has that id. `gradserve keys list` has them.")
        key = key.model_copy(update={"revoked_at": key.revoked_at or _now()})
        await self._write(key)
        return key

    def lacks_seeds(self, table: KeyTable) -> bool:
        return any(id in table.usable and id not in table.stored for id in self._seeds)

    async def store_seeds(self, *, replace: bool) -> None:
        seeds = chain.from_iterable((id, key.model_dump_json()) for id, key in self._seeds.items())
        await self._database.run("keys_seed", secrets.token_hex(8), VERSION, int(replace), *seeds)

    async def _write(self, key: Key) -> None:
        await self._database.run("keys_write", secrets.token_hex(8), key.id, key.model_dump_json())
        await RedisLog(self._database).sync()
        await asyncio.sleep(TRUST_SECONDS * CLOCK_RATE_MARGIN)


def keys_at_start(settings: Settings) -> KeyTable:
    """For a process that has no event loop yet, and whose Redis may be starting too."""

    async def read(url: str) -> KeyTable:
        deadline = time.monotonic() + START_SECONDS
        async with Database(url) as database:
            while True:
                try:
                    return await Keys(database, settings.tenants_by_key).read()
                except DatabaseDown as error:
                    if time.monotonic() > deadline:
                        message = f"Nothing answers at GRADSERVE_REDIS_URL, where the keys are: {error}"
                        raise Misconfigured(f"{message.rstrip('.')}. Start Redis, or correct the address.") from None
                    await asyncio.sleep(RETRY_SECONDS)

    assert settings.redis_url is not None
    return asyncio.run(read(settings.redis_url.get_secret_value()))


def new_secret() -> str:
    return f"gs_{secrets.token_hex(24)}"


def _find(secret: str, keys: Mapping[str, Key]) -> Key | None:
    """Only hashes are looked up and compared, so the time that this takes says nothing about any key."""
    hashed = _hash(secret)
    key = keys.get(hashed[:ID_DIGITS])
    return key if key and hmac.compare_digest(key.hash, hashed) else None


def _hash(secret: str) -> str:
    """A key of ours is 192 random bits, which need neither a salt nor a slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _now() -> datetime:
    return datetime.now(UTC)
