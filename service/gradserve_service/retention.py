"""The header by which a client says that it has a file too, so that the service need only cache it."""

from contextlib import suppress

from fastapi import Request

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.records import RETENTION_HEADER, Retention
from gradserve_common.store.errors import BucketDown, DatabaseDown
from gradserve_service.context import caller


def retention(request: Request) -> Retention:
    match request.headers.get(RETENTION_HEADER, "keep").strip().lower():
        case "keep":
            return "keep"
        case "cache":
            return "cache"
        case other:
            raise Refusal("invalid_request", f"{RETENTION_HEADER} must be keep or cache, not {other[:40]!r}.")


async def note_download(request: Request, job_id: str) -> None:
    """After the answer that held the result. If it fails, the result is only kept for longer."""
    context, tenant = caller(request)
    with suppress(DatabaseDown, BucketDown):
        await context.store.blobs.room.trim(tenant, downloaded=job_id)
