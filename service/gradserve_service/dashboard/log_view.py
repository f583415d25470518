"""What the pages make of a job's log."""

import asyncio
from dataclasses import dataclass

from gradserve_common.protocol.records import JobRecord
from gradserve_common.store.buckets.bucket import Bucket, log_key
from gradserve_common.store.errors import BucketDown
from gradserve_service.dashboard.terminal import as_displayed

LOG_BYTES = 32 * 1024
WHOLE_LOG_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True)
class Log:
    text: str
    is_cut: bool


async def read_log(bucket: Bucket, tenant: str, record: JobRecord, most: int = LOG_BYTES) -> Log | None:
    """Its end. None while the blob storage is away."""
    kept, total = b"", 0
    try:
        async for piece in await bucket.stream(log_key(tenant, record.id, record.attempts), None):
            kept, total = (kept + piece)[-most:], total + len(piece)
    except FileNotFoundError:
        pass
    except BucketDown:
        return None
    if total > most:  # the cut may fall within a code
        kept = kept[kept.find(b"\n", 0, most // 8) + 1 :]
    return Log(await asyncio.to_thread(as_displayed, kept.decode(errors="replace")), total > most)
