"""Every refusal leaves the service here, as `application/problem+json`, or as a page for the dashboard."""

import json
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from structlog.contextvars import bind_contextvars

from gradserve_common.protocol.errors import Problem, Refusal
from gradserve_common.protocol.faults import invalid_request
from gradserve_common.store.buckets.s3_access import S3Refuses
from gradserve_common.store.errors import BucketDown, BucketFull, DatabaseDown, DatabaseUntrusted
from gradserve_service.dashboard.addresses import is_nowhere, is_page, page_with
from gradserve_service.dashboard.credentials import is_browser_opening, wants_page
from gradserve_service.dashboard.rendering import refusal_page
from gradserve_service.methods import Methods

MEDIA_TYPE = "application/problem+json"
HEADERS = {
    "unauthorized": {"WWW-Authenticate": "Bearer"},
    "queue_full": {"Retry-After": "5"},
    "unavailable": {"Retry-After": "1"},
}
log = structlog.get_logger()


def problem(request: Request, refusal: Refusal, headers: Mapping[str, str] | None = None) -> Response:
    headers = headers or HEADERS.get(refusal.code, {})
    if is_page(request.scope["path"]):
        page = refusal_page(request, refusal)
        page.headers.update(headers)
        return page
    if refusal.code in ("unauthorized", "not_found") and is_nowhere(request.scope["path"]) and wants_page(request):
        return refusal_page(request, Refusal("not_found", "There is no page at this address."))  # no key would open it
    must_sign_in = refusal.code == "unauthorized" and is_browser_opening(request)
    must_wait = refusal.code == "unavailable" and wants_page(request)
    if (must_sign_in or must_wait) and (address := page_with(request.scope["path"])):
        return RedirectResponse(address, 303)  # which explains, and offers the file again once it can be had
    status = refusal.status
    body = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        code=refusal.code,
        detail=refusal.message,
        details=refusal.details,
    )
    return Response(json.dumps(body.model_dump()), status, headers, MEDIA_TYPE)


def install(app: FastAPI, methods: Methods) -> None:
    async def answer(request: Request, error: Exception) -> Response:
        refusal = refusal_for(request, error)
        if refusal.code == "method_not_allowed":  # the router's own `Allow` has only the first route of that path
            return problem(request, refusal, {"Allow": methods.allow_header(request.scope["path"])})
        return problem(request, refusal)

    expected = Refusal, RequestValidationError, HTTPException, ClientDisconnect, DatabaseDown, BucketDown
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, answer)


def refusal_for(request: Request, error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case RequestValidationError():
            return invalid_request(_without_place(error.errors()))
        case HTTPException(status_code=405):
            return Refusal("method_not_allowed", f"{request.scope['path']} does not take {request.method}. See /docs.")
        case HTTPException():
            return Refusal("not_found", f"There is no route {request.scope['path']}. See /docs.")
        case ClientDisconnect():
            return Refusal("invalid_request", "The request ended before its body did.")
        case BucketFull():
            return Refusal(
                "storage_full", f"The service's storage is full: {error}. Delete jobs or add room, then try again."
            )
        case DatabaseDown() | BucketDown():
            name = "Redis" if isinstance(error, DatabaseDown) else "The blob storage"
            part = "redis" if isinstance(error, DatabaseDown) else "blob_storage"
            log.warning("unavailable", part=name, cause=str(error), **_about(request))
            if isinstance(error, S3Refuses | DatabaseUntrusted):
                return Refusal("unavailable", f"The service is set up wrongly. {error}.", part=part)
            return Refusal("unavailable", f"{name} is not answering. Try again shortly.", part=part, is_silent=True)
    bind_contextvars(**_about(request))  # for uvicorn, which logs the traceback and closes the connection
    return Refusal("internal", "The service failed, through no fault of this request. Its log has the cause.")


def _about(request: Request) -> dict[str, str]:
    about = {"tenant": request.scope.get("state", {}).get("tenant"), "job_id": request.path_params.get("id")}
    return {name: value for name, value in about.items() if value}


def _without_place(faults: Iterable[Any]) -> list[Any]:
    """FastAPI starts each location with `query`, `path` or `header`."""
    return [fault | {"loc": fault["loc"][1:]} for fault in faults]
