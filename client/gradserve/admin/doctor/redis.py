"""Whether Redis answers, and whether it will keep the jobs that it is given."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from urllib.parse import urlsplit

from redis import Redis
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, BusyLoadingError, RedisError, ResponseError
from redis.retry import Retry

from gradserve.admin import CannotStart
from gradserve.admin.doctor.findings import Finding
from gradserve.admin.doctor.slots import check_slots
from gradserve.admin.redis import EmbeddedRedis
from gradserve_common.listening import is_loopback
from gradserve_common.protocol.records import WorkerInfo
from gradserve_common.settings import Settings
from gradserve_common.store.database import Database
from gradserve_common.store.errors import DatabaseDown
from gradserve_common.store.queue.workers import Workers
from gradserve_common.store.redis_log import CONSENT, CONSENT_OPTION, may_switch

SECONDS = 5
OPTIONS = ("appendfsync", "no-appendfsync-on-rewrite", "save", CONSENT_OPTION)
OLDEST = (6, 2)  # the first with XAUTOCLAIM, by which tickets are delivered again
UNREACHABLE = "Start Redis, or correct the address in GRADSERVE_REDIS_URL. If it speaks TLS, write rediss://."
PASSWORD = "Put Redis's password in GRADSERVE_REDIS_PASSWORD_FILE, or in the URL as redis://:PASSWORD@HOST."
SYNCING = (
    f"Set `appendfsync no` and `{CONSENT_OPTION} {CONSENT}`, and allow CONFIG: gradserve then has it sync only when it "
    "must. Or set `appendfsync always`, which slows every job."
)


def check_embedded() -> Finding:
    try:
        with TemporaryDirectory() as folder:
            program = EmbeddedRedis(Path(folder), Path(folder)).command[0]
    except CannotStart:
        fix = "Install valkey-server or redis-server, or set GRADSERVE_REDIS_URL."
        return Finding("redis", "broken", "`gradserve serve` would find no Redis to run.", fix)
    return Finding("redis", "ok", f"`gradserve serve` will run its own, with {program}.")


def check_redis(settings: Settings) -> Iterator[Finding]:
    if settings.redis_url is None:
        return
    url = settings.redis_url.get_secret_value()
    parts = urlsplit(url)
    place = parts.path if parts.scheme == "unix" else f"{parts.hostname}:{parts.port or 6379}"
    try:
        once = Retry(NoBackoff(), 0)
        with Redis.from_url(
            url, decode_responses=True, socket_timeout=SECONDS, socket_connect_timeout=SECONDS, retry=once
        ) as redis:
            redis.ping()
            facts = _ask(redis, "INFO")
            options = {name: value for asked in OPTIONS for name, value in _ask(redis, "CONFIG GET", asked).items()}
            guarded = bool({"password", "ssl_certfile"} & redis.connection_pool.connection_kwargs.keys())
    except (RedisError, OSError, TypeError, ValueError) as error:
        yield Finding("redis", "broken", f"Cannot use the Redis at {place}: {error}", _cure(error, parts.scheme))
        yield Finding("workers", "skipped", "They are listed in Redis.")
        return
    version = (
        f"Valkey {facts['valkey_version']}" if "valkey_version" in facts else f"Redis {facts.get('redis_version', '')}"
    )
    yield Finding("redis", "ok", f"{version.strip()} answers at {place}.")
    if not guarded:
        near = parts.scheme == "unix" or is_loopback(parts.hostname or "")
        message = "It has no password, and whoever can reach it can run code on every worker."
        yield Finding("redis", "warning" if near else "broken", message, f"Set `requirepass`. {PASSWORD}")
    if facts:
        yield from _check_server(facts)
        yield from _check_keeping(facts, options)
    else:
        fix = "See for yourself that it has `appendonly yes`, `appendfsync always` and `maxmemory-policy noeviction`."
        yield Finding("redis", "warning", "It refuses INFO, so its version and settings were not checked.", fix)
    try:
        yield from check_slots(asyncio.run(_live_slots(url, settings)))
    except DatabaseDown as error:
        fix = "Let gradserve's user run EVAL and EVALSHA, on the keys and channels `gs:*`."
        yield Finding("redis", "broken", f"It does not run gradserve's scripts: {error}", fix)


def _ask(redis: Redis, *command: str) -> dict[str, Any]:
    try:
        return cast("dict[str, Any]", redis.execute_command(*command))
    except ResponseError:  # a hosted Redis hides some commands
        return {}


def _cure(error: Exception, scheme: str) -> str:
    text = str(error)
    if isinstance(error, AuthenticationError) or "NOAUTH" in text:
        return PASSWORD
    if isinstance(error, BusyLoadingError):
        return "Wait until it has read its data."
    if isinstance(error, TypeError | ValueError):
        return "Correct the options after `?` in GRADSERVE_REDIS_URL."
    if "MISCONF" in text:
        return "It cannot write to its disk. Make room there, or let it write to its `dir`."
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return "Use the host name in its certificate. For a private authority, add ?ssl_ca_certs=FILE to the URL."
    if "CERTIFICATE_REQUIRED" in text:
        return "It wants a certificate from its clients: add ssl_certfile=FILE&ssl_keyfile=FILE to the URL."
    if scheme == "rediss":
        return (
            "Check that Redis is running, that this is its `tls-port`, and that the files in the URL exist. "
            "If it has no TLS, write redis://."
        )
    return UNREACHABLE


def _check_server(facts: dict[str, Any]) -> Iterator[Finding]:
    if tuple(map(int, str(facts["redis_version"]).split(".")[:2])) < OLDEST:
        yield Finding("redis", "broken", "It is too old.", f"Upgrade it to {OLDEST[0]}.{OLDEST[1]} or later.")
    if facts.get("cluster_enabled"):
        yield Finding("redis", "broken", "It is a cluster.", "Use a single Redis, with `cluster-enabled no`.")
    if facts.get("role", "master") != "master":
        yield Finding("redis", "broken", "It is a replica.", "Give the primary's address in GRADSERVE_REDIS_URL.")
    limit, used, policy = facts.get("maxmemory", 0), facts.get("used_memory", 0), facts.get("maxmemory_policy")
    if policy not in (None, "noeviction"):
        message = f"Its maxmemory-policy is {policy}, so at its `maxmemory` it drops keys that jobs need."
        yield Finding("redis", "broken" if limit else "warning", message, "Set `maxmemory-policy noeviction`.")
    if limit and used > 0.7 * limit:
        message = f"It holds {used:,} bytes, and its maxmemory is {limit:,}. New jobs are refused at 80% of that."
        fix = "Raise `maxmemory`, or lower GRADSERVE_KEEP_SECONDS."
        yield Finding("redis", "broken" if used > 0.8 * limit else "warning", message, fix)


def _check_keeping(facts: dict[str, Any], options: dict[str, Any]) -> Iterator[Finding]:
    if not facts.get("aof_enabled"):
        fix = "Run `CONFIG SET appendonly yes`, and put `appendonly yes` in its configuration."
        if options.get("save") == "":
            yield Finding("redis", "broken", "It keeps nothing on disk: a restart loses every job and key.", fix)
        else:
            yield Finding("redis", "warning", "A crash loses the jobs and keys since its last snapshot.", fix)
    elif gap := _gap_in_syncing(options):
        yield Finding("redis", "warning", gap, SYNCING)
    elif options.get("no-appendfsync-on-rewrite") == "yes":
        message = "It does not sync while it rewrites its log, so a power cut then loses jobs that were confirmed."
        yield Finding("redis", "warning", message, "Set `no-appendfsync-on-rewrite no`.")
    else:
        yield Finding("redis", "ok", "It writes every change to disk, and syncs before a job is confirmed.")


def _gap_in_syncing(options: dict[str, Any]) -> str | None:
    policy = options.get("appendfsync")
    if policy == "always" or may_switch(options):
        return None
    if policy == "no":
        return "With `appendfsync no`, a power cut loses the jobs that were confirmed in the last 30 s or so."
    if policy is None:
        return "It hides CONFIG, so each `submit` waits a second for a sync. With `appendfsync no`, none comes."
    return "With `appendfsync everysec`, each `submit` waits a second for the next sync (WAITAOF)."


async def _live_slots(url: str, settings: Settings) -> list[WorkerInfo]:
    async with Database(url) as database:
        return await Workers(database, settings.lease_seconds).live()
