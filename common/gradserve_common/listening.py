"""The service's socket, which other machines may reach only if there are keys."""

import ipaddress
import socket
from collections.abc import Callable

from gradserve_common.settings import Misconfigured, Settings


def listen(settings: Settings, has_stored_keys: Callable[[], bool]) -> socket.socket:
    if not (settings.api_keys or is_loopback(settings.host) or has_stored_keys()):
        raise Misconfigured(
            f"A job runs its sender's code, so with no key the service listens on loopback only, not on "
            f"{settings.host}. Make one with `gradserve keys create TENANT`, on the same --data-dir or "
            "GRADSERVE_REDIS_URL, or set GRADSERVE_API_KEYS=TENANT:KEY."
        )
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise Misconfigured(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. Choose another --host or --port."
        ) from None


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
