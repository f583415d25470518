"""Decides who is asking, before any route runs."""

import hashlib
import re
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gradserve_common.protocol.errors import Refusal
from gradserve_common.settings import is_loopback
from gradserve_service.problems import problem

KEYLESS_TENANT = "default"
OPEN_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json"})
HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([^:\[\]]+))(?::\d+)?")


class Gate:
    def __init__(self, app: ASGIApp, tenants_by_key: Mapping[str, str]) -> None:
        self._app = app
        # Looking up a key's hash takes a time that says nothing about the key.
        self._tenants = {_hash(key): tenant for key, tenant in tenants_by_key.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                scope["state"]["tenant"] = self._admit(scope["method"], scope["path"], Headers(scope=scope))
            except Refusal as refusal:
                app = problem(refusal)
        await app(scope, receive, send)

    def _admit(self, method: str, path: str, headers: Headers) -> str | None:
        if not self._tenants:
            _refuse_other_sites(method, headers)
            return KEYLESS_TENANT
        if path in OPEN_PATHS:
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Refusal(
                "unauthorized", "This service needs a key. Send `Authorization: Bearer KEY`, or set GRADSERVE_API_KEY."
            )
        tenant = self._tenants.get(_hash(key.strip()))
        if tenant is None:
            raise Refusal("unauthorized", "This key is not known here. Ask whoever runs the service for one.")
        return tenant


def _refuse_other_sites(method: str, headers: Headers) -> None:
    """With no key, a web page in the user's browser must not be able to run code here."""
    host = headers.get("host", "").lower()
    name = HOST.fullmatch(host)
    if name is None or not is_loopback(name[1] or name[2]):
        raise Refusal(
            "forbidden",
            f"With no key set up, this service answers only as localhost, not as Host {host!r}. "
            "Use localhost, or set GRADSERVE_API_KEYS.",
        )
    if method in ("GET", "HEAD", "OPTIONS"):
        return
    own_origin = headers.get("origin", f"http://{host}").lower() in (f"http://{host}", f"https://{host}")
    if not own_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise Refusal("forbidden", "Origin or Sec-Fetch-Site shows that another site sent this request.")


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
