import json

import pytest

from gradserve_common.protocol.errors import JobFailure, Refusal
from gradserve_common.protocol.faults import parse_request
from gradserve_common.protocol.records import Progress, WorkerInfo
from gradserve_common.settings import Settings
from gradserve_common.store import open_store
from gradserve_common.store.blobs.index import Incoming
from gradserve_common.store.queue.views import Ending
from tests.service.line_job import SOURCE, digest, job

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(cluster):
    async with open_store(Settings(redis_url=cluster.settings["redis_url"], blob_url=str(cluster.blobs))) as store:
        yield store


async def submit(store, tenant="ann", **fields):
    code = Incoming(store.bucket)
    await code.write(SOURCE)
    request = parse_request(json.dumps(job({"blob": digest(SOURCE)}, **fields)))
    return (await store.jobs.submit(tenant, request, [code])).id


async def announce(store, pool):
    slot = WorkerInfo(id=pool, device=pool, device_name=pool, threads=1, memory_mib=1, python="3", packages={})
    await store.workers.announce(pool, slot)


def failure(code):
    return Ending(error=JobFailure(code, "It failed.", "Retry.").info())


async def test_a_cursor_does_not_count_other_tenants_jobs(store, cluster):
    first = await submit(store, "bob")
    ahead = 10**14  # of the clock, which would otherwise hide the count
    cluster.redis.zadd("gs:index:bob:all", {first: ahead})
    for tenant in ("ann", "ann", "bob"):
        await submit(store, tenant)
    assert (await store.jobs.page("bob", {}, 1, None)).next_cursor == str(ahead + 1)


async def test_a_blob_quota_is_each_tenants_own(store):
    store.blobs.room.quota = len(SOURCE) + 1
    for tenant in ("ann", "Ann", "ann"):
        await submit(store, tenant)
    with pytest.raises(Refusal, match="MAX_TENANT_BYTES"):
        await store.blobs.check_room("ann", 2)
    await store.blobs.check_room("bob", len(SOURCE))


async def test_a_job_that_comes_back_wakes_a_lingering_slot(store, cluster):
    job_id = await submit(store)
    await store.attempts.claim("cpu", "lost")
    bell = await store.database.run("linger", "cpu", "idle", 60)
    await store.attempts.reconcile()
    assert not cluster.redis.exists(bell)
    cluster.redis.zadd("gs:leases", {job_id: 0})
    await store.attempts.reconcile()
    assert cluster.redis.exists(bell)


async def test_a_stale_attempt_changes_nothing(store, cluster):
    job_id = await submit(store)
    stale = await store.attempts.claim("cpu", "one")
    cluster.redis.zadd("gs:leases", {job_id: 0})
    fresh = await store.attempts.claim("cpu", "two")
    assert not await store.attempts.report(stale, Progress(done=9))
    assert await store.attempts.finish(stale, Progress(), Ending(values={"loss": 1})) is None
    for _ in range(2):  # as when Redis's first answer is lost
        assert await store.attempts.finish(fresh, Progress(), Ending(values={"loss": 0.1 + 0.2})) == "succeeded"
    record = await store.jobs.read("ann", job_id)
    assert (record.attempts, record.values) == (2, {"loss": 0.1 + 0.2})


@pytest.mark.parametrize(("code", "statuses"), [("internal", ["queued", "queued", "failed"]), ("crashed", ["failed"])])
async def test_only_our_own_faults_get_three_attempts(store, code, statuses):
    job_id, seen = await submit(store), []
    while claim := await store.attempts.claim("cpu", "slot"):
        seen.append(await store.attempts.finish(claim, Progress(), failure(code)))
    assert (seen, (await store.jobs.read("ann", job_id)).error.code) == (statuses, code)


async def test_three_lost_workers_end_the_job(store, cluster):
    job_id = await submit(store)
    while await store.attempts.claim("cpu", "slot"):
        cluster.redis.zadd("gs:leases", {job_id: 0})
        await store.attempts.reconcile()
    record = await store.jobs.read("ann", job_id)
    assert (record.status, record.attempts, record.error.code) == ("failed", 3, "worker_lost")


async def test_a_canceled_job_stops_its_attempt_and_stays_canceled(store):
    job_id = await submit(store)
    claim = await store.attempts.claim("cpu", "slot")
    await store.jobs.cancel("ann", job_id)
    assert not await store.attempts.report(claim, Progress())
    assert await store.attempts.finish(claim, Progress(), Ending()) is None
    assert (await store.jobs.read("ann", job_id)).status == "canceled"


async def test_a_lingering_slot_spares_one_ticket_which_reconciling_restores(store, cluster):
    bell = await store.database.run("linger", "cpu", "slot", 60)
    await submit(store)
    assert (cluster.redis.exists("gs:idle:cpu"), bell, await store.tickets.waiting("cpu")) == (0, "gs:bell:slot", 0)
    await submit(store)
    assert await store.tickets.waiting("cpu") == 1
    assert await store.attempts.claim_next_to_arrive("cpu", "other") is None
    for _ in range(2):
        await store.attempts.reconcile()
        assert await store.tickets.waiting("cpu") == 2


async def test_auto_follows_the_gpus(store):
    early = await submit(store)
    await announce(store, "cpu")
    await announce(store, "cuda")
    await store.attempts.reconcile()
    late, stranded, pinned = await submit(store), await submit(store), await submit(store, device="cuda")
    assert await store.attempts.claim("cpu", "cpu") is None
    assert [(await store.attempts.claim("cuda", "cuda")).job_id for _ in range(2)] == [early, late]
    assert [slot.busy for slot in await store.workers.live()] == [False, True]
    await store.workers.withdraw("cuda", "cuda")
    await store.attempts.reconcile()
    assert (await store.attempts.claim("cpu", "cpu")).job_id == stranded
    assert await store.attempts.claim("cpu", "cpu") is None
    assert "cuda" in (await store.jobs.read("ann", pinned)).warnings[0]


async def test_a_backlog_that_changes_pool_leaves_no_tenant_behind(store, cluster):
    first = await submit(store)
    fields, copies = cluster.redis.hgetall(f"gs:job:{first}"), cluster.redis.pipeline(transaction=False)
    for n in range(1, 3000):
        number = int(fields["number"]) + n
        copies.hset(f"gs:job:{n}", mapping=fields | {"number": number})
        copies.zadd("gs:line:cpu:ann", {n: number}).sadd("gs:movable:cpu", n)
    copies.execute()
    others = [await submit(store, tenant) for tenant in ("bob", "cat", "dan", "eve")]
    await announce(store, "cuda")
    await store.database.run("reconcile", "")
    assert [(await store.attempts.claim("cuda", "slot")).job_id for _ in range(5)] == [first, *others]


async def test_long_requests_stay_out_of_redis(store):
    data = [{"inline": {"input": [0.5] * 5000}}]
    await submit(store, data=data)
    claim = await store.attempts.claim("cpu", "slot")
    with await store.blobs.open("ann", claim.request, claim.blob_sizes[claim.request]) as file:
        assert json.load(file)["data"] == data
