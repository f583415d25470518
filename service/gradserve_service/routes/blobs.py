"""Uploading files ahead of a job."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.files import DIGEST_PATTERN, Digest
from gradserve_common.protocol.records import BlobInfo
from gradserve_common.store.blobs.index import Incoming
from gradserve_service.context import caller
from gradserve_service.limits import enforce
from gradserve_service.openapi import BLOB_BODY, RETENTION
from gradserve_service.retention import retention

router = APIRouter(prefix="/v1/blobs", tags=["blobs"])
EXCESS = "The blob has more than {:,} bytes"
GRACE_SECONDS = 600


@router.post("", status_code=201, openapi_extra={"requestBody": BLOB_BODY, "parameters": [RETENTION]})
async def upload_blob(request: Request) -> BlobInfo:
    """Store the raw body, and give the digest that names it."""
    context, tenant = caller(request)
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise Refusal("invalid_request", "A blob is the raw body, not a form. With curl, use --data-binary @FILE.")
    announced = int(request.headers.get("content-length", 0))
    enforce(context.settings, "max_blob_bytes", announced, EXCESS)
    await context.store.blobs.check_room(tenant, announced)
    blob = Incoming(context.store.bucket)
    try:
        async for piece in request.stream():
            enforce(context.settings, "max_blob_bytes", blob.size + len(piece), EXCESS)
            await blob.write(piece)
        await context.store.blobs.add(tenant, blob, retention(request))
    finally:
        blob.discard()
    return BlobInfo(blob=blob.digest, size=blob.size)


@router.post("/expire", status_code=204)
async def expire_blobs(request: Request, blob: Annotated[list[Digest], Query(max_length=100)]) -> None:
    """Keep these blobs for only ten more minutes, unless they are used again or an unended job names them."""
    context, tenant = caller(request)
    await context.store.blobs.expire(tenant, blob, context.settings.keep_seconds, GRACE_SECONDS)


@router.head("/{digest}", response_class=Response)
async def check_blob(request: Request, digest: Annotated[str, Path(pattern=DIGEST_PATTERN)]) -> Response:
    """Whether the blob is here. Asking renews its retention."""
    context, tenant = caller(request)
    size = await context.store.blobs.renew(tenant, digest, retention(request))
    if size is None:
        raise Refusal("not_found", f"There is no blob {digest}.")
    return Response(headers={"Content-Length": str(size)})


@router.delete("/{digest}", status_code=204)
async def delete_blob(request: Request, digest: Annotated[str, Path(pattern=DIGEST_PATTERN)]) -> None:
    """Delete a blob, unless a job that has not ended names it."""
    context, tenant = caller(request)
    await context.store.blobs.delete(tenant, digest)
