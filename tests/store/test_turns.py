"""Whose job is next. A job is made to last by moving its start back."""

import random
from collections import Counter

import pytest

from gradserve_common.protocol.records import Progress
from gradserve_common.store.queue.views import Ending
from tests.store.test_queue import store, submit

__all__ = ["store"]
pytestmark = pytest.mark.anyio


def let_pass(cluster, claim, seconds):
    cluster.redis.hincrbyfloat(f"gs:job:{claim.job_id}", "started_at", -seconds)


async def serve(store, cluster, seconds_of):
    claim = await store.attempts.claim("cpu", "slot")
    let_pass(cluster, claim, seconds_of[claim.tenant])
    await store.attempts.finish(claim, Progress(), Ending())
    return claim.tenant


async def queue(store, **counts):
    return {tenant: [await submit(store, tenant) for _ in range(count)] for tenant, count in counts.items()}


async def test_free_slots_are_dealt_round_and_each_tenant_keeps_its_order(store):
    ann, bob = (await queue(store, ann=3, bob=2)).values()
    served = [(await store.attempts.claim("cpu", "slot")).job_id for _ in range(5)]
    assert served == [ann[0], bob[0], ann[1], bob[1], ann[2]]
    assert await store.attempts.claim("cpu", "slot") is None


@pytest.mark.parametrize("seed", range(3))
async def test_waiting_tenants_get_equal_seconds_to_within_one_job(store, cluster, seed):
    draw, used = random.Random(seed), Counter()
    longest = {"ann": 10_000, "Ann": 3000, "ann-1": 1000}
    await queue(store, **dict.fromkeys(longest, 70))
    for _ in range(70):
        seconds_of = {tenant: draw.uniform(10, most) for tenant, most in longest.items()}
        tenant = await serve(store, cluster, seconds_of)
        assert used[tenant] <= min(used[other] for other in longest) + 100  # the time that really passes counts too
        used[tenant] += seconds_of[tenant]


async def test_a_newcomer_is_next_and_has_earned_nothing_by_being_away(store, cluster):
    seconds_of = {"ann": 100, "bob": 60}
    await queue(store, ann=8)
    for _ in range(5):
        await serve(store, cluster, seconds_of)
    await queue(store, bob=8)
    assert [await serve(store, cluster, seconds_of) for _ in range(4)] == ["bob", "bob", "ann", "bob"]


async def test_a_job_counts_while_it_runs_and_when_it_is_canceled(store, cluster):
    await queue(store, ann=2, bob=6)
    long = await store.attempts.claim("cpu", "other")
    let_pass(cluster, long, 100)
    await store.attempts.report(long, Progress())
    assert [await serve(store, cluster, {"bob": 45}) for _ in range(2)] == ["bob"] * 2
    let_pass(cluster, long, 100)
    await store.jobs.cancel("ann", long.job_id)
    assert [await serve(store, cluster, {"ann": 1, "bob": 45}) for _ in range(4)] == ["bob"] * 3 + ["ann"]


async def test_a_long_job_is_forgotten_in_as_long_a_time(store, cluster):
    await queue(store, ann=1)
    await serve(store, cluster, {"ann": 3600})
    cluster.redis.hincrbyfloat("gs:seconds:cpu", "ann:away", -3600)
    await queue(store, bob=3)
    await serve(store, cluster, {"bob": 10})
    await queue(store, ann=1)
    assert await serve(store, cluster, {"ann": 1, "bob": 10}) == "ann"


async def test_lines_from_when_turns_counted_jobs_start_level(store, cluster):
    await queue(store, ann=2, bob=2)
    cluster.redis.delete("gs:seconds:cpu")
    cluster.redis.zadd("gs:turns:cpu", {"ann": 5, "bob": 90_000})
    assert [await serve(store, cluster, {"ann": 10, "bob": 10}) for _ in range(2)] == ["ann", "bob"]
