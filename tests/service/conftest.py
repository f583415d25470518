import pytest

from tests.cluster import Cluster


@pytest.fixture(scope="session")
def _shared_idle(tmp_path_factory):
    limits = {"max_blob_bytes": 3_000_000, "max_job_bytes": 100_000, "max_batches": 5, "max_queued_jobs": 8}
    with Cluster(tmp_path_factory.mktemp("idle"), api_keys="ann:a-key,bob:b-key", **limits) as cluster:
        cluster.start_service()
        cluster.http.headers["Authorization"] = "Bearer a-key"
        yield cluster


@pytest.fixture
def idle(_shared_idle):
    """An empty service with low limits, two tenants and no worker. Its `http` speaks as the first tenant."""
    _shared_idle.redis.flushall()
    return _shared_idle
