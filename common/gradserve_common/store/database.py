"""The connection to Redis, and the scripts in `lua/` that make each of our steps atomic."""

import asyncio
import hashlib
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache
from importlib.resources import files
from typing import Any, Self, TypeVar
from urllib.parse import parse_qsl, urlsplit

import structlog
from redis.asyncio import BlockingConnectionPool, Connection, Redis
from redis.exceptions import NoScriptError, OutOfMemoryError, RedisError

from gradserve_common.settings import Misconfigured
from gradserve_common.store.errors import DatabaseDown, DatabaseFull, DatabaseUntrusted

T = TypeVar("T")
Wait = tuple[str, float]  # for a list to get an item, for at most so many seconds
log = structlog.get_logger()

RETRY_SECONDS = 0.25
REPLY_SECONDS = 15
HUB_LINE = "GRADSERVE_REDIS_URL from the hub's /secrets/redis/worker.env"
SPEAK_TLS = f"If this Redis speaks TLS, write rediss://; for docker-compose.hub.yml, copy {HUB_LINE}"
ASK_THE_HUB = f"Copy {HUB_LINE} again. To use another address, add it to the hub's GRADSERVE_REDIS_HOSTS"
NAME_THE_CA = "For a private CA, add ?ssl_ca_certs=FILE to GRADSERVE_REDIS_URL"


class Database:
    def __init__(self, url: str) -> None:
        pool = BlockingConnectionPool.from_url(
            url, max_connections=32, timeout=None, decode_responses=True, socket_timeout=None, socket_connect_timeout=5
        )
        self.redis = Redis.from_pool(pool)
        self._is_plain = url.startswith("redis://")
        self._tls_advice = ASK_THE_HUB if "ssl_ca_data" in pool.connection_kwargs else NAME_THE_CA

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.redis.aclose()

    async def run(self, script: str, *arguments: str | bytes | float, after: Wait | None = None) -> Any:
        """With `after`, Redis runs the script as soon as that wait is over, with no round trip in between."""
        sha, text = _script(script)
        waits = [("BLPOP", *after)] if after else []
        async with self.connection() as connection:
            try:
                return await _last_answer(connection, *waits, ("EVALSHA", sha, 0, *arguments))
            except NoScriptError:
                return await _last_answer(connection, ("EVAL", text, 0, *arguments))

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        """For `REPLY_SECONDS` at most. Not redis-py's client, which would send a script twice on its own."""
        pool = self.redis.connection_pool
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                connection = await pool.get_connection()
                try:
                    yield connection
                except BaseException:
                    await connection.disconnect(nowait=True)  # an answer may still be on its way
                    raise
                finally:
                    await pool.release(connection)
        except (RedisError, OSError) as error:
            raise self._meaning(error) from error

    def _meaning(self, error: Exception) -> DatabaseDown:
        text = str(error) or f"no answer in {REPLY_SECONDS} s"
        if "CERTIFICATE_VERIFY_FAILED" in text:
            fault = "it is for another host" if "mismatch" in text else _verdict(text)
            return DatabaseUntrusted(f"Redis's certificate is not trusted: {fault}. {self._tls_advice}")
        if self._is_plain and isinstance(error.__context__, ConnectionResetError):
            return DatabaseDown(f"{text}. {SPEAK_TLS}")
        if "OOM command not allowed" in text or isinstance(error, OutOfMemoryError):
            return DatabaseFull("Redis has reached its maxmemory")
        return DatabaseFull(text) if "No space left" in text else DatabaseDown(text)


async def _last_answer(connection: Connection, *commands: tuple[Any, ...]) -> Any:
    await connection.send_packed_command(connection.pack_commands(commands))
    return [await connection.read_response() for _ in commands][-1]


def check_certificates(url: str) -> None:
    """Refuse files that cannot be used, which redis-py would report at each connection, without their names."""
    options = dict(parse_qsl(urlsplit(url).query))
    if not url.startswith("rediss://"):
        if any(name.startswith("ssl_") for name in options):
            raise Misconfigured("GRADSERVE_REDIS_URL has ssl_ options, so it must start with rediss://.")
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if certificate := options.get("ssl_ca_data"):
            context.load_verify_locations(cadata=certificate)
    except (ssl.SSLError, TypeError):
        raise Misconfigured(
            "GRADSERVE_REDIS_URL: ssl_ca_data is not a whole certificate, in percent-encoded PEM. Copy the line again."
        ) from None
    try:
        if path := options.get(name := "ssl_ca_certs"):
            context.load_verify_locations(path)
        if path := options.get(name := "ssl_certfile"):
            context.load_cert_chain(path, options.get("ssl_keyfile"), options.get("ssl_password", ""))
    except OSError as error:
        raise Misconfigured(
            f"GRADSERVE_REDIS_URL: cannot use {name}={path}: {error.strerror}. Give a PEM file."
        ) from None


def _verdict(text: str) -> str:
    return text.partition("verify failed: ")[2].partition(" (")[0] or "it cannot be verified"


async def persist(step: Callable[[], Awaitable[T]]) -> T:
    """Repeat a step until Redis answers."""
    warned = False
    while True:
        try:
            return await step()
        except DatabaseDown as error:
            if not warned:
                log.warning("waiting for Redis", cause=str(error))
            warned = True
            await asyncio.sleep(RETRY_SECONDS)


async def persist_while(wanted: Callable[[], bool], step: Callable[[], Awaitable[T]]) -> T | None:
    """Repeat a step until Redis answers, or until it is no longer wanted."""

    async def step_if_wanted() -> T | None:
        return await step() if wanted() else None

    return await persist(step_if_wanted)


def pairs(flat: list[str]) -> dict[str, str]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


@cache
def _script(name: str) -> tuple[str, str]:
    folder = files(__package__) / "lua"
    text = (folder / "prelude.lua").read_text() + (folder / f"{name}.lua").read_text()
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest(), text
