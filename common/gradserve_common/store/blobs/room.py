"""A tenant's quota, and its cache: the blobs and results that its SDK has too, which go first when room is needed."""

from gradserve_common.protocol.errors import Refusal
from gradserve_common.store.buckets.bucket import Bucket, blob_key, result_key
from gradserve_common.store.database import Database

QUOTA_SETTING = "GRADSERVE_MAX_TENANT_BYTES"
HOW_TO_MAKE_ROOM = (
    "Delete jobs or blobs that you no longer need, or wait for them to grow old (GRADSERVE_KEEP_SECONDS), "
    "or have the limit raised."
)


class Room:
    def __init__(self, database: Database, bucket: Bucket, quota: int, cache_bytes: int) -> None:
        self._database, self._bucket = database, bucket
        self.quota, self._cache_bytes = quota, min(cache_bytes, quota // 2)

    async def require(self, tenant: str, size: int) -> None:
        """Evict what it takes for `size` more bytes, or refuse."""
        if (stored := await self._evict(tenant, self.quota, self.quota, size)) + size <= self.quota:
            return
        await self._database.run("cache_release", tenant)
        raise Refusal(
            "storage_full",
            f"Your blobs and results take {stored:,} bytes, and with this they would pass the limit of {self.quota:,} "
            f"({QUOTA_SETTING}). {HOW_TO_MAKE_ROOM}",
            limit=self.quota,
            setting=QUOTA_SETTING,
            stored=stored,
            wanted=size,
        )

    async def make(self, tenant: str, size: int, quota: int) -> bool:
        """For a worker, which goes by the quota that its job was accepted under. Whether `size` more bytes now fit."""
        return await self._evict(tenant, quota, quota, size) + size <= quota

    async def trim(self, tenant: str, downloaded: str = "") -> None:
        """Bring the cache within its bound, with the result of the job `downloaded` in it."""
        await self._evict(tenant, self._cache_bytes, self.quota, 0, downloaded)

    async def trim_all(self) -> None:
        for tenant in await self._database.run("cache_tenants"):
            await self.trim(tenant)

    async def delete_claimed(self, tenant: str, digest: str) -> None:
        try:
            await self._bucket.delete(blob_key(tenant, digest))
        finally:
            await self._database.run("sweep_done", tenant, digest)

    async def _evict(self, tenant: str, bound: int, quota: int, wanted: int, downloaded: str = "") -> int:
        """The bytes that the tenant then stores. If this stops halfway, the sweeps find the files that are left."""
        while True:
            arguments = tenant, bound, quota, wanted, downloaded
            blobs, results, has_more, stored = await self._database.run("evict", *arguments)
            await self._bucket.each(lambda digest: self.delete_claimed(tenant, digest), blobs)
            await self._bucket.each(lambda result: self._bucket.delete(result_key(tenant, *result)), results)
            if not has_more:
                return int(stored)


def redis_full(used: int, bound: int) -> Refusal:
    return Refusal(
        "storage_full",
        f"Redis holds {used:,} bytes, and past {bound:,} it takes nothing new, so that it can finish the jobs that it "
        "has. Delete ended jobs, or have it given more memory (`maxmemory`) or a lower GRADSERVE_KEEP_SECONDS.",
        limit=bound,
        setting="maxmemory",
    )
