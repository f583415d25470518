"""Results that other jobs name, with the test as both client and worker."""

import json

import pytest

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.faults import parse_request
from gradserve_common.protocol.registry import KINDS
from gradserve_common.store.confirming import confirm
from gradserve_common.store.queue import jobs
from gradserve_common.store.sweeping import sweep_old
from tests.store.test_room import QUOTA, call, content, on_disk, store, submit, work  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.anyio
HOUR = 3600


async def reader(store, job_id, tenant="ann"):
    request = parse_request(json.dumps(KINDS["hvp"].example_request | {"vector": {"job": job_id}}))
    return (await store.jobs.submit(tenant, request)).id


async def refusal(store, job_id, tenant="ann"):
    with pytest.raises(Refusal) as caught:
        await reader(store, job_id, tenant)
    assert [fault["field"] for fault in caught.value.details["fields"]] == ["vector"]
    return caught.value.status, caught.value.message.replace(job_id, "ID")


async def succeeded(store):
    await submit(store, content("first"), "keep")
    return (await work(store)).id


def has_result(cluster, job_id):
    return f"{job_id}.1" in on_disk(cluster)


async def test_only_a_result_that_its_tenant_still_has_can_be_named(store):
    queued = await submit(store, content("first"), "keep")
    assert await refusal(store, queued) == (
        409,
        "vector: job ID is still queued. Wait for it to succeed, then send this one.",
    )
    await store.jobs.cancel("ann", queued)
    assert "its status is canceled" in (await refusal(store, queued))[1]

    assert await refusal(store, await succeeded(store), "bob") == await refusal(store, "0" * 20, "bob")

    evicted, *_ = [await call(store, content(step)) for step in range(5)]
    status, message = await refusal(store, evicted)
    assert (status, "`submit`" in message) == (410, True)


async def test_a_result_is_not_deleted_or_expired_in_use_and_each_use_renews_it(store, cluster):
    async def outlasts_a_sweep(job_id, *, aged):
        if aged:
            cluster.redis.zincrby("gs:ended", -2 * HOUR, job_id)
        await sweep_old(store, HOUR)
        return has_result(cluster, job_id)

    made = await succeeded(store)
    using = await reader(store, made)
    with pytest.raises(Refusal, match=f"Job {using} needs the result"):
        await store.jobs.forget("ann", made)
    assert await outlasts_a_sweep(made, aged=True)

    cluster.redis.zincrby("gs:ended", -2 * HOUR, made)
    await work(store)
    assert await outlasts_a_sweep(made, aged=False)
    assert not await outlasts_a_sweep(made, aged=True)
    assert not cluster.redis.keys("gs:readers:*")


async def test_a_result_that_is_being_deleted_cannot_be_named(store, monkeypatch):
    made, delete, refusals = await succeeded(store), store.bucket.delete, []

    async def name_it_meanwhile(key):
        refusals.append((await refusal(store, made))[0])
        await delete(key)

    monkeypatch.setattr(store.bucket, "delete", name_it_meanwhile)
    await store.jobs.forget("ann", made)
    assert set(refusals) == {422}


async def test_a_downloaded_result_is_not_evicted_in_use(store, cluster):
    made = await call(store, content("first"))
    using = await reader(store, made)
    await store.blobs.room.make("ann", QUOTA - 100, QUOTA)
    assert on_disk(cluster) == {f"{made}.1": 100}
    await store.jobs.cancel("ann", using)
    await store.blobs.room.make("ann", QUOTA, QUOTA)
    assert not on_disk(cluster)


async def test_a_result_that_stays_never_joins_the_cache(store, cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "stays_on_service", lambda kind: True)
        made = await call(store, content("first"))
    for step in range(5):
        await call(store, content(step))
    assert has_result(cluster, made)


async def test_confirming_a_job_syncs_the_results_that_it_names(store, monkeypatch):
    made, synced = await succeeded(store), []

    async def flush(keys):
        synced.extend(keys)

    using = await reader(store, made)
    monkeypatch.setattr(store.bucket, "flush", flush)
    assert await confirm(store, "ann", using)
    assert synced == [f"v1/ann/results/{made}.1"]
