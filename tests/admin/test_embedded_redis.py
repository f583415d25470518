import time
from contextlib import suppress

import redis

from tests.cluster import eventually


def test_a_kill_loses_no_write_that_redis_has_answered(cluster):
    """Kills at the worst moment, if one comes: when Redis has answered a write that is not yet in its file."""
    enough = time.monotonic() + 2.5  # to take in two of the syncs that Redis would by default make each second
    while True:
        answered = cluster.redis.incr("count")
        if cluster.redis.info("persistence")["aof_buffer_length"] or time.monotonic() > enough:
            break
    cluster.kill(cluster.redis_process)
    cluster.start_redis()

    def reloaded():
        with suppress(redis.ConnectionError):
            return cluster.redis.ping()

    eventually(reloaded)
    assert cluster.redis.get("count") == str(answered)
