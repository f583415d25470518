"""A container's health check: `python -m gradserve.admin.health service|worker`. Exits with 1, and why, if unwell."""

import json
import socket
import sys
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

import redis

from gradserve_common.settings import Misconfigured, Settings, load_settings

ANSWER_SECONDS = 5


def service_fault(settings: Settings) -> str | None:
    host = settings.local_host
    try:
        with closing(HTTPConnection(host, settings.port, timeout=ANSWER_SECONDS)) as connection:
            connection.request("GET", "/healthz")
            status = connection.getresponse().status
    except (OSError, HTTPException) as error:
        return f"The service does not answer on {host}:{settings.port}: {error}."
    return None if status == 200 else f"The service answers /healthz with {status}."


def worker_fault(settings: Settings) -> str | None:
    """A slot announces itself once its device has passed the self-test, and then only while its event loop turns."""
    if settings.redis_url is None:
        return "GRADSERVE_REDIS_URL is not set."
    host = socket.gethostname()
    try:
        slots = _live_slots(settings.redis_url.get_secret_value(), host)
    except redis.RedisError as error:
        return f"Redis does not answer: {error}"
    if not slots:
        return f"No slot of {host} has announced itself in Redis. See the worker's log."
    faults = [f"The {slot['device']} slot takes no jobs: {slot['fault']}" for slot in slots if slot["fault"]]
    return " ".join(faults) or None


def _live_slots(url: str, host: str) -> list[dict[str, Any]]:
    """Not through the store, whose imports would cost each check most of a second."""
    timeouts = {"socket_timeout": ANSWER_SECONDS, "socket_connect_timeout": ANSWER_SECONDS}
    connection: Any = redis.Redis.from_url(url, decode_responses=True, **timeouts)
    with connection:
        now = "{}.{:06}".format(*connection.time())
        alive = (connection.zrangebyscore(f"gs:alive:{place}", now, "+inf") for place in ("cpu", "cuda", "broken"))
        ours = [slot for slots in alive for slot in slots if slot.rsplit("-", 2)[0] == host]
        return [json.loads(found) for slot in ours if (found := connection.hget("gs:workers", slot))]


def main(arguments: list[str]) -> str | None:
    try:
        match arguments:
            case ["service"]:
                return service_fault(load_settings())
            case ["worker"]:
                return worker_fault(load_settings())
    except Misconfigured as error:
        return str(error)
    return __doc__


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
