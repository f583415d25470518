"""From a template to a response, with the headers that keep a page to itself."""

from functools import cache, partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from fastapi import Request, Response
from fastapi.responses import HTMLResponse

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.plots import label
from gradserve_common.protocol.text import plain
from gradserve_service.dashboard import wording
from gradserve_service.dashboard.addresses import list_address
from gradserve_service.dashboard.credentials import signed_link
from gradserve_service.dashboard.job_view import JobView
from gradserve_service.dashboard.list_view import SweepView
from gradserve_service.plots import SVG_HEADERS

if TYPE_CHECKING:
    from jinja2 import Environment

# For all that a session fetches: no other origin may embed it, and no cache may keep it.
PRIVATE = {
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
HEADERS = PRIVATE | {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",  # under `no-referrer`, our own forms would say `Origin: null`
}
PICTURE = PRIVATE | SVG_HEADERS


def render(request: Request, template: str, status: int = 200, /, **shown: Any) -> Response:
    state = request.scope["state"]
    session = state.get("session")
    shown |= {"signed_in": state.get("tenant") if session else None, "signed_link": partial(signed_link, session)}
    page = _environment().get_template(template).render(shown)
    return HTMLResponse(page, status, HEADERS)


def refusal_page(request: Request, refusal: Refusal) -> Response:
    status = refusal.status
    if refusal.code == "unauthorized":
        request.scope["state"].pop("session", None)  # its key may have been revoked in mid-request
        return render(request, "sign_in.html", status)
    passing = refusal.code == "unavailable" and request.method == "GET"
    return render(request, "refusal.html", status, title=HTTPStatus(status).phrase, refusal=refusal, live=passing)


@cache
def _environment() -> "Environment":
    import jinja2  # only once someone looks

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: plain(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters = wording.ago, wording.brief, wording.clip, wording.counted, wording.duration, wording.ending, wording.size
    environment.filters |= {function.__name__: function for function in filters}
    environment.filters |= {"label": label, "shape": wording.shape_of}
    environment.globals |= {"list_address": list_address, "JobView": JobView, "SweepView": SweepView}
    return environment
