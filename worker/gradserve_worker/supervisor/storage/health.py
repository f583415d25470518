"""Whether this worker can use S3. One that cannot would fail jobs that the others could do."""

import asyncio
from contextlib import suppress

import structlog

from gradserve_common.settings import Misconfigured
from gradserve_common.store import Store
from gradserve_common.store.buckets.bucket import Bucket
from gradserve_common.store.buckets.s3 import S3
from gradserve_common.store.buckets.s3_access import S3Down, S3Refuses
from gradserve_common.store.errors import BucketDown, BucketFull

RECHECK_SECONDS = 1
log = structlog.get_logger()


async def await_storage(store: Store) -> None:
    """As the worker starts. Raises `Misconfigured` where waiting would not help."""
    if store.blobs.cache is None:
        return
    try:
        with suppress(BucketFull):
            await store.blobs.cache.tidy()
    except (BucketDown, OSError) as error:
        raise Misconfigured(f"The cache cannot be used: {error}. Set GRADSERVE_CACHE_DIR to another folder.") from None
    said = None
    while failure := await _check(store.bucket):
        if isinstance(failure, S3Refuses) or not isinstance(failure, S3Down):
            raise Misconfigured(f"{failure}.")
        if str(failure) != said:
            said = str(failure)
            log.warning("waiting for the blob storage", cause=said)
        await asyncio.sleep(RECHECK_SECONDS)


async def storage_fault(bucket: Bucket) -> str | None:
    """Why no job should be taken now. It costs nothing unless one of this worker's transfers has met an outage."""
    if isinstance(bucket, S3) and bucket.in_doubt and (failure := await _check(bucket)):
        return f"Its worker cannot use the blob storage. {failure}."
    return None


async def _check(bucket: Bucket) -> BucketDown | None:
    try:
        with suppress(BucketFull):  # which each job reports for itself
            await bucket.check()
    except BucketDown as failure:
        return failure
    return None
