"""A worker that holds no job does not keep Docker waiting, even when Redis has gone first."""

import time

import pytest

from gradserve_common.store.queue.attempts import LINGER_SECONDS
from tests.worker.faults import assert_serves


@pytest.mark.parametrize("idle_seconds", [0, 4 * LINGER_SECONDS], ids=["just after a job", "later"])
def test_an_idle_worker_stops_without_redis(cluster, idle_seconds):
    cluster.start_service()
    worker = cluster.start_worker()
    with cluster.client() as client:
        assert_serves(client)
        time.sleep(idle_seconds)
        cluster.kill(cluster.redis_process)
    worker.terminate()
    assert worker.wait(20) == 0
