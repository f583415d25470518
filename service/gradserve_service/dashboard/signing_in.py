"""Trades a key for a session, and ends the session. `static/live.js` sends these requests."""

from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from gradserve_common.protocol.errors import Refusal
from gradserve_common.store.access.sessions import LIFETIME_SECONDS
from gradserve_service.context import caller
from gradserve_service.dashboard.credentials import COOKIE, PROOF, session_of
from gradserve_service.dashboard.rendering import PRIVATE

MAX_FORM_BYTES = 16 * 1024

router = APIRouter()


@router.get("/sign-in")
async def ask_for_key() -> Response:
    """Any page asks for a key when it needs one."""
    return RedirectResponse("/", 303)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    context, _ = caller(request)
    form = await _form(request)
    key_id = await context.keyring.id_of(form.get("key", "").strip())
    if context.keyring.keyless:
        return Response(None, 204)
    if key_id is None:
        raise Refusal("unauthorized", "This key is not known here, or has been revoked.")
    await _end_session(request)
    token, proof = await context.store.sessions.open(key_id)
    response = _leave_cookie(request, token, LIFETIME_SECONDS)
    response.headers[PROOF] = proof
    return response


@router.get("/signed-in")
async def confirm_session() -> Response:
    """The gate has answered by now if the session is over. A page that is not live asks this instead of itself."""
    return Response(None, 204, PRIVATE)


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    await _end_session(request)
    return _leave_cookie(request, "", 0)


def is_behind_tls(request: Request) -> bool:
    """The service itself speaks plain HTTP. A form's `Origin` tells even where the proxy does not."""
    headers = request.headers
    return any(headers.get(name, "").lower().startswith("https") for name in ("origin", "x-forwarded-proto"))


def own_address(request: Request) -> str:
    """The service's, as the browser has it."""
    return f"{'https' if is_behind_tls(request) else 'http'}://{request.headers.get('host', 'localhost')[:300]}"


async def _end_session(request: Request) -> None:
    sessions = caller(request)[0].store.sessions
    if session := await session_of(request, sessions):
        await sessions.close(session)


def _leave_cookie(request: Request, token: str, seconds: int) -> Response:
    response = Response(None, 204, PRIVATE)
    response.set_cookie(COOKIE, token, seconds, secure=is_behind_tls(request), httponly=True, samesite="strict")
    return response


async def _form(request: Request) -> dict[str, str]:
    """Anyone may send this, so no more than a little is read."""
    body = b""
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_FORM_BYTES:
            raise Refusal("too_large", f"The form has more than {MAX_FORM_BYTES:,} bytes. Enter only the key.")
    return dict(parse_qsl(body.decode(errors="replace")))
