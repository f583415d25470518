"""Puts a job on disk before its sender is told that it may leave: its files first, then its record."""

from gradserve_common.store import Store
from gradserve_common.store.buckets.bucket import blob_key, result_key


async def confirm(store: Store, tenant: str, job_id: str) -> bool:
    """False if there is no such job. From now on a worker syncs the job's result before it records it."""
    answer = await store.database.run("confirm", tenant, job_id)
    if answer is None:
        return False
    blobs, results = answer
    keys = [blob_key(tenant, digest) for digest in blobs.split()[::2]]
    keys += [result_key(tenant, *result) for result in results]
    await store.bucket.flush(keys)
    await store.redis_log.sync()
    # A Redis that lost its power just before that sync has synced a log without the job.
    return bool(await store.database.run("confirm", tenant, job_id))
