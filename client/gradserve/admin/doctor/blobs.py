"""Whether files can be written, read and deleted where the blobs go, and whether there is room."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryFile

from gradserve.admin.doctor.findings import Finding
from gradserve_common.settings import GIB, Misconfigured, Settings
from gradserve_common.store.buckets import folder_at, open_bucket
from gradserve_common.store.buckets.s3 import S3
from gradserve_common.store.buckets.s3_signing import has_own_keys
from gradserve_common.store.errors import BucketDown, BucketFull

SECONDS = 20
STUCK = "Check GRADSERVE_BLOB_URL, and that its disk or its S3 server answers."
ACCESS = (
    "Check that the bucket exists, and AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
    "The key must be able to put, get, list and delete."
)
ROOM = "Make room on that disk, delete old jobs, or lower GRADSERVE_KEEP_SECONDS."


def check_blobs(settings: Settings) -> Iterator[Finding]:
    url = str(settings.blob_url)
    if url.startswith("s3://"):
        yield (finding := _round_trip(url, ACCESS))
        if finding.status == "ok":
            yield from _check_parts(url)
        return
    folder = folder_at(url)
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    fix = f"Make {nearest} a folder that user {os.getuid()} can write to, or choose another place for the data."
    yield _round_trip(str(folder), fix) if nearest == folder else _check_unmade(folder, nearest, settings, fix)
    if nearest.is_dir():
        free, kept = shutil.disk_usage(nearest).free, settings.min_free_bytes
        message = f"{free / GIB:,.1f} GiB are free, and {kept / GIB:,.2f} must stay so (GRADSERVE_MIN_FREE_BYTES)."
        if free < kept + GIB:
            yield Finding("blobs", "broken" if free < kept else "warning", message, ROOM)
        else:
            yield Finding("blobs", "ok", f"{free / GIB:,.1f} GiB are free.")


def _check_parts(url: str) -> Iterator[Finding]:
    bucket, unswept = open_bucket(url), "The parts of a killed upload are not swept"
    rule = "give the bucket a rule that aborts incomplete uploads after a day."
    if not has_own_keys():
        yield Finding("blobs", "warning", f"{unswept} under a machine's role.", f"Set AWS_ACCESS_KEY_ID, or {rule}")
    elif isinstance(bucket, S3):
        try:
            asyncio.run(bucket.sweep_parts(datetime.min.replace(tzinfo=UTC)))  # which lists them, and aborts none
        except BucketDown as error:
            yield Finding("blobs", "warning", f"{unswept}.", f"{error}. Or {rule}")


def _check_unmade(folder: Path, nearest: Path, settings: Settings, fix: str) -> Finding:
    """It is not made here, since its name may be a mistake."""
    try:
        TemporaryFile(dir=nearest).close()
    except OSError as error:
        return Finding("blobs", "broken", f"{folder} cannot be made: {error.strerror}.", fix)
    if settings.redis_url is None:
        return Finding("blobs", "ok", f"{folder} can be made.")
    fix = "If the service is running, set GRADSERVE_BLOB_URL as it is set there. Several machines need S3."
    return Finding("blobs", "warning", f"{folder} does not exist, though the service makes it as it starts.", fix)


def _round_trip(url: str, fix: str) -> Finding:
    async def check() -> None:
        async with asyncio.timeout(SECONDS):
            await open_bucket(url).check()

    try:
        asyncio.run(check())
    except (BucketDown, Misconfigured, OSError) as error:
        cause = str(error) or f"no answer in {SECONDS} s"
        return Finding("blobs", "broken", f"Cannot use {url}: {cause}", ROOM if isinstance(error, BucketFull) else fix)
    return Finding("blobs", "ok", f"A file was written, read and deleted in {url}.")
