"""What `gradserve keys` does, on whichever Redis is found."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from gradserve.admin.data_folder import DataFolder
from gradserve.admin.deployment import deployment
from gradserve.errors import RequestError, Unreachable
from gradserve_common.protocol.errors import Refusal
from gradserve_common.store.access.keys import Key, Keys
from gradserve_common.store.database import Database
from gradserve_common.store.errors import DatabaseDown

__all__ = ["Key", "create_key", "list_keys", "revoke_key"]

T = TypeVar("T")


def create_key(tenant: str, data_dir: Path | None) -> tuple[str, Key, bool]:
    """The key, its record, and whether it is the first."""

    async def create(keys: Keys) -> tuple[str, Key, bool]:
        first = not await keys.all()
        return *await keys.create(tenant), first

    return _with_keys(create, data_dir, make=True)


def list_keys(data_dir: Path | None) -> list[Key]:
    return _with_keys(Keys.all, data_dir)


def revoke_key(id_or_key: str, data_dir: Path | None) -> tuple[Key, bool]:
    """The key's record, and whether it was the last."""

    async def revoke(keys: Keys) -> tuple[Key, bool]:
        return await keys.revoke(id_or_key), all(key.revoked_at for key in await keys.all())

    return _with_keys(revoke, data_dir)


def _with_keys(act: Callable[[Keys], Awaitable[T]], data_dir: Path | None, *, make: bool = False) -> T:
    async def run(url: str, seeds: dict[str, str]) -> T:
        async with Database(url) as database:
            return await act(Keys(database, seeds))

    # A mistyped folder is not to be made, and then shown to have no keys.
    with deployment(data_dir, start=make or data_dir is None or DataFolder(data_dir).redis.is_dir()) as settings:
        assert settings.redis_url is not None
        try:
            return asyncio.run(run(settings.redis_url.get_secret_value(), settings.tenants_by_key))
        except Refusal as refusal:
            raise RequestError(refusal.message) from None
        except DatabaseDown as error:
            raise Unreachable(
                f"Redis, where the keys are, did not do as asked: {str(error).rstrip('.')}. "
                "Run `gradserve doctor`, then try again."
            ) from None
