"""What the service does unasked. Any number of services may do it at once."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine

import structlog

from gradserve_common.settings import Settings
from gradserve_common.store import Store
from gradserve_common.store.database import persist
from gradserve_common.store.sweeping import sweep_old, sweep_parts, sweep_strays
from gradserve_service.keyring import REFRESH_SECONDS, Keyring

log = structlog.get_logger()


def chores(store: Store, keyring: Keyring, settings: Settings) -> list[Coroutine[None, None, None]]:
    keep = settings.keep_seconds
    return [
        _repeat("reading keys", keyring.refresh, REFRESH_SECONDS),
        _repeat("reconciling", store.attempts.reconcile, min(settings.lease_seconds / 4, 1)),
        _repeat("deleting saved states", store.attempts.delete_dropped, 1),
        _repeat("ending a dead service's sync", store.redis_log.switch_back, 30),
        _repeat("sweeping", lambda: sweep_old(store, keep), min(keep / 4, 30)),
        _repeat("sweeping strays", lambda: sweep_strays(store, keep), keep / 4),
        _repeat("sweeping parts", lambda: sweep_parts(store, keep), min(keep / 4, 600)),
    ]


async def _repeat(name: str, chore: Callable[[], Awaitable[None]], every_seconds: float) -> None:
    while True:
        try:
            await persist(chore)
        except Exception:
            log.exception("a chore failed", chore=name)
        await asyncio.sleep(every_seconds)
