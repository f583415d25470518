"""The state of the service and its workers."""

from fastapi import APIRouter, Request

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.records import WorkerList
from gradserve_common.store.buckets.s3_access import S3Down
from gradserve_common.store.errors import DatabaseUntrusted
from gradserve_service.context import caller

router = APIRouter(tags=["service"])


@router.get("/v1/workers")
async def list_workers(request: Request) -> WorkerList:
    """Each slot of each live worker. Only your own jobs make one `busy`."""
    context, tenant = caller(request)
    return WorkerList(items=await context.store.workers.live(tenant))


@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    """The service's process answers."""
    return {"status": "alive"}


@router.get("/readyz")
async def is_ready(request: Request) -> dict[str, str]:
    """Redis, the blob storage and a worker answer."""
    store = caller(request)[0].store
    try:
        await store.bucket.size("readyz")
        slots = await store.workers.live()
    except (S3Down, DatabaseUntrusted) as error:
        raise Refusal(
            "unavailable", f"{error}.", part="blob_storage" if isinstance(error, S3Down) else "redis"
        ) from None
    if not slots:
        raise Refusal("unavailable", "No worker is in service. Start one with `gradserve worker`.")
    if all(slot.fault for slot in slots):
        message = "No worker is in service. Each slot's `fault` in /v1/workers says why."
        raise Refusal("unavailable", message, unconfined=any(slot.warnings for slot in slots))
    return {"status": "ready"}
