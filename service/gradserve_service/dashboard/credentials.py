"""How a request shows its session: by the cookie, with either the proof or a signed link.

A browser sends a cookie to every port of its host, so the cookie alone is worth nothing. Even with the proof, a session
opens only the pages: it cannot run code or delete.
"""

from urllib.parse import urlencode

from starlette.requests import Request

from gradserve_common.store.access.sessions import Session, Sessions
from gradserve_service.dashboard.addresses import is_page, page_with

COOKIE = "gradserve_session"
PROOF = "Gradserve-Proof"
SIGNATURE = "signature"


async def session_of(request: Request, sessions: Sessions) -> Session | None:
    """None unless it opens this request. A link's signature is taken off the query, which is then the route's own."""
    path, token = request.scope["path"], request.cookies.get(COOKIE)
    if not token:
        return None
    if is_page(path) and (proof := request.headers.get(PROOF)):
        session = await sessions.find(token)
        return session if session and session.has_proof(proof) else None
    is_link = request.method in ("GET", "HEAD") and page_with(path)
    if is_link and (signature := request.query_params.get(SIGNATURE)):
        others = [(name, value) for name, value in request.query_params.multi_items() if name != SIGNATURE]
        request.scope["query_string"] = urlencode(others).encode()
        session = await sessions.find(token)
        return session if session and session.has_signed(path, signature) else None
    return None


def signed_link(session: Session | None, path: str, **query: str) -> str:
    if session:
        query[SIGNATURE] = session.signature_of(path)
    return f"{path}?{urlencode(query)}" if query else path


def wants_page(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def is_browser_opening(request: Request) -> bool:
    """Whether a browser that has signed in is opening this address by itself, as from a bookmark."""
    return COOKIE in request.cookies and wants_page(request) and "authorization" not in request.headers
