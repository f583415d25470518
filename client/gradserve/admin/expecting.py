"""Tells Redis that a worker is on its way, before the worker can: the service may take a job sooner than that."""

import os
import socket
import time
from contextlib import suppress
from typing import Any

from redis import Redis, RedisError

STARTING = "gs:starting"  # as in `lua/prelude.lua`; the store's imports would hold up the start
LIFETIME_SECONDS, RENEW_SECONDS, ANSWER_SECONDS = 30, 1, 2


class Expectation:
    def __init__(self, url: str) -> None:
        self._redis: Any = Redis.from_url(url, socket_timeout=ANSWER_SECONDS, socket_connect_timeout=ANSWER_SECONDS)
        self._name = f"{socket.gethostname()}-{os.getpid()}"
        self._due = 0.0

    def renew(self) -> None:
        if time.monotonic() >= self._due:
            with suppress(RedisError, OSError):  # the service says what is wrong with Redis
                self._redis.zadd(STARTING, {self._name: self._redis.time()[0] + LIFETIME_SECONDS})
                self._due = time.monotonic() + RENEW_SECONDS

    def close(self) -> None:
        with suppress(RedisError, OSError), self._redis:
            self._redis.zrem(STARTING, self._name)
