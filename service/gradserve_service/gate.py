"""Decides who is asking, before any route runs."""

import asyncio
import hmac
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gradserve_common.listening import is_loopback
from gradserve_common.protocol.errors import Refusal
from gradserve_common.store.access.sessions import Session
from gradserve_common.store.errors import DatabaseDown
from gradserve_service.context import Context
from gradserve_service.dashboard.addresses import OPEN_PAGES, is_page
from gradserve_service.dashboard.credentials import session_of
from gradserve_service.dashboard.rendering import PRIVATE
from gradserve_service.keyring import Credential, Keyring
from gradserve_service.problems import problem, refusal_for

OPEN_PATHS = OPEN_PAGES | {"/healthz", "/readyz", "/openapi.json"}
READING = ("GET", "HEAD", "OPTIONS")
HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([^:\[\]]+))(?::\d+)?")


class Gate:
    """Sets the request's `tenant`: None on an open path, and for the operator at `/metrics`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        context: Context = scope["state"]["context"]
        headers = Headers(scope=scope)
        try:
            tenant, key = await _admit(context, scope, headers)
        except (Refusal, DatabaseDown) as error:
            request = Request(scope)
            return await problem(request, refusal_for(request, error))(scope, receive, send)
        scope["state"]["tenant"] = tenant
        if tenant is None:
            return await self._app(scope, receive, send)
        if isinstance(key, Session):
            send = _privately(send)
        return await self._serve_until_revoked(context.keyring, key, scope, receive, send)

    async def _serve_until_revoked(
        self, keyring: Keyring, key: Credential, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """A wait, an event stream or a transfer can outlast its key."""
        start: Message | None = None
        finished = False

        async def send_and_note(message: Message) -> None:
            nonlocal start, finished
            await send(message)
            finished = start is not None and not message.get("more_body")
            start = start or message

        try:
            async with asyncio.timeout(None) as cutoff:
                with keyring.watch(key, scope["state"]["tenant"], cutoff):
                    await self._app(scope, receive, send_and_note)
        except TimeoutError:
            if not cutoff.expired():
                raise
            if start is None:
                await problem(Request(scope), _unauthorized(key))(scope, receive, send)
            elif not finished and "content-length" not in Headers(raw=start["headers"]):
                await send({"type": "http.response.body"})  # a download is left cut short, as its client will see


async def _admit(context: Context, scope: Scope, headers: Headers) -> tuple[str | None, Credential]:
    """The tenant, and what it came in with."""
    method, path, key = scope["method"], scope["path"], _bearer(headers)
    operator = context.settings.metrics_key
    if path == "/metrics" and operator and hmac.compare_digest(key.encode(), operator.get_secret_value().encode()):
        return None, key
    tenant, session = None, None
    if path not in OPEN_PATHS:
        tenant = await context.keyring.tenant_of(key)
        if tenant is None and not key and (session := await session_of(Request(scope), context.store.sessions)):
            tenant = await context.keyring.tenant_of(session)
            scope["state"]["session"] = session
        if tenant is None:
            raise _unauthorized(key)
    if context.keyring.keyless:
        _refuse_other_hosts(headers)
    if method not in READING and (context.keyring.keyless or is_page(path)):
        _refuse_other_origins(headers, must_tell=session is not None)
    return tenant, session or key


def _privately(send: Send) -> Send:
    async def send_privately(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(PRIVATE)
        await send(message)

    return send_privately


def _bearer(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _unauthorized(key: Credential) -> Refusal:
    if key:
        message = "This key is not known here, or has been revoked. Ask whoever runs the service for one."
    else:
        message = "This service needs a key. Send `Authorization: Bearer KEY`, or set GRADSERVE_API_KEY."
    return Refusal("unauthorized", message)


def _refuse_other_hosts(headers: Headers) -> None:
    """With no key, a web page in the user's browser must not be able to run code here."""
    host = headers.get("host", "").lower()
    name = HOST.fullmatch(host)
    if name is None or not is_loopback(name[1] or name[2]):
        raise Refusal(
            "forbidden",
            f"With no key set up, this service answers only as localhost, not as Host {host!r}. "
            "Use localhost, or make a key with `gradserve keys create TENANT`.",
        )


def _refuse_other_origins(headers: Headers, *, must_tell: bool) -> None:
    """SameSite does not keep a cookie from another port of this host. A browser always tells where a form was."""
    host = headers.get("host", "").lower()
    origin = headers.get("origin", "" if must_tell else f"http://{host}")
    own_origin = origin.lower() in (f"http://{host}", f"https://{host}")
    if not own_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise Refusal(
            "forbidden",
            "Origin or Sec-Fetch-Site shows that another site sent this request. "
            "Send it from this service's own pages; a proxy in front must pass Host on unchanged.",
        )
