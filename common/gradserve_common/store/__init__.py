"""Records and the queue in Redis, and files in a folder or S3. Never imports torch."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from gradserve_common.settings import Misconfigured, Settings
from gradserve_common.store.access.sessions import Sessions
from gradserve_common.store.blobs.index import Blobs
from gradserve_common.store.blobs.results import Results
from gradserve_common.store.blobs.room import Room
from gradserve_common.store.buckets import open_bucket
from gradserve_common.store.buckets.bucket import Bucket
from gradserve_common.store.buckets.cache import Cache
from gradserve_common.store.buckets.s3 import S3
from gradserve_common.store.database import Database, check_certificates
from gradserve_common.store.queue.attempts import Attempts
from gradserve_common.store.queue.jobs import Jobs
from gradserve_common.store.queue.metrics import Metrics
from gradserve_common.store.queue.tickets import Tickets
from gradserve_common.store.queue.workers import Workers
from gradserve_common.store.redis_log import RedisLog

PATIENCE_LEASES = 2  # how long an outage of S3 a job sits out


@dataclass(frozen=True)
class Store:
    database: Database
    bucket: Bucket
    blobs: Blobs
    tickets: Tickets
    jobs: Jobs
    attempts: Attempts
    workers: Workers
    metrics: Metrics
    sessions: Sessions
    results: Results
    redis_log: RedisLog


def check_configured(settings: Settings) -> tuple[str, str]:
    """The addresses of Redis and of the blobs."""
    if settings.redis_url is None or settings.blob_url is None:
        raise Misconfigured(
            "Set GRADSERVE_REDIS_URL and GRADSERVE_BLOB_URL, the same for the service and every worker. "
            "To run everything on one machine, use `gradserve serve`."
        )
    check_certificates(settings.redis_url.get_secret_value())
    return settings.redis_url.get_secret_value(), settings.blob_url


@asynccontextmanager
async def open_store(settings: Settings) -> AsyncIterator[Store]:
    redis_url, blob_url = check_configured(settings)
    local = (settings.cache_dir or settings.data_dir / "cache").expanduser().absolute()
    spool = local / "drafts" if settings.cache_dir else None
    bucket = open_bucket(blob_url, settings.min_free_bytes, spool, PATIENCE_LEASES * settings.lease_seconds)
    cache = Cache(bucket, local, settings.cache_bytes, settings.min_free_bytes) if isinstance(bucket, S3) else None
    async with Database(redis_url) as database, Tickets(redis_url, settings.lease_seconds) as tickets:
        room = Room(database, bucket, settings.max_tenant_bytes, settings.max_tenant_cache_bytes)
        blobs = Blobs(database, bucket, room, cache)
        jobs = Jobs(database, bucket, blobs, tickets, settings.max_queued_jobs)
        attempts = Attempts(database, bucket, tickets, room, settings.lease_seconds)
        workers = Workers(database, settings.lease_seconds)
        yield Store(
            database,
            bucket,
            blobs,
            tickets,
            jobs,
            attempts,
            workers,
            Metrics(database),
            Sessions(database),
            Results(bucket, cache),
            RedisLog(database),
        )
