"""Where files are kept: a folder on one machine, or S3 for several."""

import asyncio
import errno
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote, urlsplit

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, S3Store

from gradserve_common.settings import Misconfigured
from gradserve_common.store.drafts import Drafts

LAYOUT = "v1"  # the version of the names below, and the first part of each
SYNC_FROM_BYTES = 4 * 2**20


def file_key(tenant: str, kind: str, name: str) -> str:
    return f"{LAYOUT}/{tenant}/{kind}/{name}"


def blob_key(tenant: str, digest: str) -> str:
    return file_key(tenant, "blobs", digest.removeprefix("sha256:"))


def result_key(tenant: str, job_id: str, attempt: int) -> str:
    """Each attempt writes its own file, so that a stale one cannot replace the answer."""
    return file_key(tenant, "results", f"{job_id}.{attempt}")


def log_key(tenant: str, job_id: str, attempt: int) -> str:
    return file_key(tenant, "logs", f"{job_id}.{attempt}")


class BucketDown(Exception):
    """The blob storage did not do what it was asked."""


class BucketFull(BucketDown):
    """The disk has no room."""


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (BaseError, OSError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
        raise (BucketFull if full else BucketDown)(str(error).partition("\n")[0]) from error


class Bucket:
    """Files by key. Each appears whole or not at all; a missing one raises `FileNotFoundError`."""

    def __init__(self, store: ObjectStore, spool: Path, min_free_bytes: int) -> None:
        self._store, self._spool, self._min_free_bytes = store, str(spool), min_free_bytes
        self.drafts = Drafts(spool)

    def draft(self) -> str:
        """The name for a file that is still being written, to be given to `adopt`."""
        with storage_errors():
            return self.drafts.new()

    def check_room(self, wanted_bytes: int = 0) -> None:
        """Stop short of a full disk, on which Redis could not even delete a job."""
        disk = os.statvfs(self._spool)
        free = disk.f_bavail * disk.f_frsize
        if free - wanted_bytes < self._min_free_bytes:
            raise BucketFull(
                f"{free:,} bytes are free, and {self._min_free_bytes:,} must stay so (GRADSERVE_MIN_FREE_BYTES)"
            )

    async def put(self, key: str, content: bytes) -> None:
        with storage_errors():
            await obstore.put_async(self._store, key, content)

    async def adopt(self, key: str, draft: str, size: int) -> None:
        with storage_errors():
            await obstore.put_async(self._store, key, Path(draft), chunk_size=8 * 2**20, max_concurrency=3)
            await asyncio.to_thread(discard, draft)

    async def size(self, key: str) -> int | None:
        with storage_errors(), suppress(FileNotFoundError):
            return (await obstore.head_async(self._store, key))["size"]
        return None

    async def open(self, key: str) -> BinaryIO:
        """A read-only file with a descriptor of its own."""
        draft = self.draft()
        try:
            with storage_errors(), open(draft, "xb") as copy:
                async for piece in await obstore.get_async(self._store, key):
                    await asyncio.to_thread(copy.write, piece)
            return _open_to_read(draft)
        finally:
            discard(draft)

    async def open_whole(self, key: str, size: int) -> BinaryIO:
        """As `open`, but a file of another size, as a power cut can leave, counts as missing."""
        file = await self.open(key)
        if os.fstat(file.fileno()).st_size != size:
            file.close()
            raise FileNotFoundError(key)
        return file

    async def stored_before(self, time: datetime) -> AsyncIterator[tuple[str, str, str]]:
        """The tenant, kind and name of each such file."""
        with storage_errors(), suppress(FileNotFoundError):
            async for page in obstore.list(self._store, LAYOUT, chunk_size=200):
                for file in page:
                    match file["path"].split("/"):
                        case _, tenant, "blobs" | "results" | "logs" as kind, name if file["last_modified"] < time:
                            yield tenant, kind, name

    async def delete(self, key: str) -> None:
        with storage_errors(), suppress(FileNotFoundError):
            await obstore.delete_async(self._store, key)


class Folder(Bucket):
    """A bucket on this machine's disk. What a job waits for is done here at once, not on obstore's threads."""

    def __init__(self, root: Path, min_free_bytes: int) -> None:
        (root / "drafts").mkdir(parents=True, exist_ok=True)
        super().__init__(LocalStore(root), root / "drafts", min_free_bytes)
        self._root = str(root)

    async def put(self, key: str, content: bytes) -> None:
        self.check_room(len(content))
        draft = self.draft()
        try:
            with storage_errors(), open(draft, "xb", buffering=0) as file:
                rest = memoryview(content)
                while rest:
                    rest = rest[file.write(rest) :]
            await self.adopt(key, draft, len(content))
        except BaseException:
            discard(draft)
            raise

    async def adopt(self, key: str, draft: str, size: int) -> None:
        path = f"{self._root}/{key}"
        with storage_errors():
            if size >= SYNC_FROM_BYTES:
                await asyncio.to_thread(_sync, draft)
            try:
                os.rename(draft, path)
            except FileNotFoundError:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                os.rename(draft, path)

    async def size(self, key: str) -> int | None:
        try:
            return os.stat(f"{self._root}/{key}").st_size
        except OSError:
            return None

    async def open(self, key: str) -> BinaryIO:
        with storage_errors():
            return _open_to_read(f"{self._root}/{key}")


def open_bucket(url: str, min_free_bytes: int = 0) -> Bucket:
    try:
        if url.startswith("s3://"):
            store = S3Store.from_url(url, client_options={"timeout": timedelta(hours=1)})
            return Bucket(store, Path(tempfile.gettempdir()), min_free_bytes)
        return Folder(
            Path(unquote(urlsplit(url).path) if url.startswith("file://") else url).expanduser().resolve(),
            min_free_bytes,
        )
    except (BaseError, OSError) as error:
        raise Misconfigured(f"GRADSERVE_BLOB_URL cannot be used: {error}") from None


def discard(draft: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(draft)


def _open_to_read(path: str) -> BinaryIO:
    return open(path, "rb", buffering=0)


def _sync(path: str) -> None:
    with _open_to_read(path) as file:
        os.fsync(file.fileno())
