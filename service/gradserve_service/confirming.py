"""A 202 says that the job is on disk. Where that cannot be said, its sender still learns the job's id."""

import asyncio
import time

import structlog

from gradserve_common.protocol.errors import Refusal
from gradserve_common.store import Store
from gradserve_common.store.confirming import confirm
from gradserve_common.store.database import RETRY_SECONDS
from gradserve_common.store.errors import BucketDown, DatabaseDown

PATIENCE_SECONDS = 5  # for a Redis that is restarting
log = structlog.get_logger()


async def confirm_or_refuse(store: Store, tenant: str, job_id: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            if await confirm(store, tenant, job_id):
                return
            raise Refusal("unavailable", f"Job {job_id} was lost or deleted before it was on disk. Send it again.")
        except (DatabaseDown, BucketDown) as error:
            part = "Redis" if isinstance(error, DatabaseDown) else "the blob storage"
            # A second fsync succeeds even though the first has lost the data.
            if not isinstance(error, DatabaseDown) or time.monotonic() > deadline:
                log.warning("job not confirmed", job_id=job_id, tenant=tenant, part=part, cause=str(error))
                raise Refusal(
                    "unavailable",
                    f"Job {job_id} was queued and may run, but {part} did not confirm that it is on disk. "
                    f"Send it again with the same Idempotency-Key, or look for it at /v1/jobs/{job_id}.",
                    job=job_id,
                ) from None
        await asyncio.sleep(RETRY_SECONDS)
