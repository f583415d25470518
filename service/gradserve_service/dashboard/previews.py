"""The first numbers of each array in a small result. For a kind with no plot, they are all that a page has to show."""

import asyncio
from contextlib import suppress
from itertools import islice

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.tensorfile import ITEM_SIZES, TensorFileError, read_header
from gradserve_common.store.blobs.results import IN_MEMORY_BYTES, Results
from gradserve_common.store.errors import BucketDown
from gradserve_service.dashboard.job_view import MAX_ROWS
from gradserve_service.result_json import as_lists

NUMBERS = 6


async def read_previews(results: Results, tenant: str, record: JobRecord) -> dict[str, str]:
    """By name. A larger result is not read: its digest could be checked only at its end."""
    if record.tensors and not record.result_evicted and record.result_bytes <= IN_MEMORY_BYTES:
        with suppress(FileNotFoundError, BucketDown, TensorFileError):
            content = b"".join([piece async for piece in await results.stream(tenant, record)])
            return await asyncio.to_thread(_previews, content)
    return {}


def _previews(content: bytes) -> dict[str, str]:
    found = {}
    for name, (dtype, _, start, end) in islice(read_header(content).entries.items(), MAX_ROWS):
        stop = min(end, start + NUMBERS * ITEM_SIZES[dtype])
        with suppress(Refusal):  # for a dtype that numpy lacks
            numbers = as_lists(name, dtype, [-1], content[start:stop]) if stop > start else []
            found[name] = ", ".join(map(_written, numbers)) + (", …" if stop < end else "")
    return found


def _written(number: object) -> str:
    if isinstance(number, list):
        return f"{complex(*map(float, number)):.4g}"
    return f"{number:.4g}" if isinstance(number, float) else str(number)
