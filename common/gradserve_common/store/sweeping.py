"""Removes ended jobs and unused blobs once they are old, and files that nothing leads to."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from gradserve_common.protocol.errors import Refusal
from gradserve_common.store import Store
from gradserve_common.store.buckets.bucket import file_key
from gradserve_common.store.buckets.s3 import S3
from gradserve_common.store.errors import BucketDown

IDLE_UPLOAD_SECONDS = 900  # well past the time for which a live upload repeats a part


async def sweep_old(store: Store, keep_seconds: float) -> None:
    await asyncio.to_thread(store.bucket.drafts.sweep)

    async def forget(job: list[str]) -> None:
        with suppress(Refusal):  # another service was quicker, or it is a newer gradserve's
            await store.jobs.forget(*job)

    tried = None
    while (jobs := await store.database.run("sweep_jobs", keep_seconds)) and jobs != tried:
        await store.bucket.each(forget, jobs)
        tried = jobs
    await store.blobs.room.trim_all()
    while blobs := await store.database.run("sweep_blobs", keep_seconds):
        try:
            await store.bucket.each(lambda blob: store.blobs.room.delete_claimed(*blob), blobs)
        except BucketDown:
            for blob in blobs:  # or they could not be uploaded again until their claims lapsed
                await store.database.run("sweep_done", *blob)
            raise


async def sweep_strays(store: Store, keep_seconds: float) -> None:
    """A process that was killed between storing a file and recording it leaves one. This lists every file."""
    async for tenant, kind, name in store.bucket.stored_before(datetime.now(UTC) - timedelta(seconds=keep_seconds)):
        if kind == "blobs":
            await store.blobs.delete_unless_known(tenant, f"sha256:{name}")
        elif not await store.database.run("read", tenant, name.partition(".")[0]):
            await store.bucket.delete(file_key(tenant, kind, name))


async def sweep_parts(store: Store, keep_seconds: float) -> None:
    """A process that was killed while it sent a large file to S3 leaves them."""
    if isinstance(store.bucket, S3):
        await store.bucket.sweep_parts(datetime.now(UTC) - timedelta(seconds=min(keep_seconds, IDLE_UPLOAD_SECONDS)))
