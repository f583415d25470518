"""The style sheet, the scripts and the icon."""

import zlib
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from gradserve_service.dashboard.addresses import ASSETS
from gradserve_service.dashboard.rendering import HEADERS

MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

router = APIRouter()


@router.get("/static/{name}")
async def read_asset(request: Request, name: str) -> Response:
    if name not in ASSETS:
        raise HTTPException(404)
    content = _content(name)
    headers = HEADERS | {"Cache-Control": "no-cache", "ETag": f'"{zlib.crc32(content):x}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(None, 304, headers)
    return Response(content, 200, headers, MEDIA_TYPES[name.rpartition(".")[2]])


@cache
def _content(name: str) -> bytes:
    return (files(__package__) / "static" / name).read_bytes()
