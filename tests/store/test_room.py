"""The quota and the cache, with the test as both client and worker."""

import json
import random

import pytest

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.faults import parse_request
from gradserve_common.protocol.records import Progress
from gradserve_common.settings import Settings
from gradserve_common.store import open_store
from gradserve_common.store.blobs.index import Incoming
from gradserve_common.store.buckets.bucket import result_key, state_key
from gradserve_common.store.queue.attempts import SavedState
from gradserve_common.store.queue.views import Ending
from tests.service.line_job import digest, job

pytestmark = pytest.mark.anyio
QUOTA = 1000


@pytest.fixture
async def store(cluster):
    settings = Settings(redis_url=cluster.settings["redis_url"], blob_url=str(cluster.blobs), max_tenant_bytes=QUOTA)
    async with open_store(settings) as store:
        yield store


def content(name, size=100):
    return str(name).encode().ljust(size)


async def upload(store, blob, retention):
    incoming = Incoming(store.bucket)
    await incoming.write(blob)
    await store.blobs.add("ann", incoming, retention)


async def submit(store, blob, retention, **fields):
    await upload(store, blob, retention)
    request = parse_request(json.dumps(job({"blob": digest(blob)}, **fields)))
    return (await store.jobs.submit("ann", request, retention=retention)).id


async def work(store, result_bytes=100):
    claim, ending = await store.attempts.claim("cpu", "slot"), Ending(result_bytes=result_bytes)
    await store.bucket.put(key := result_key("ann", claim.job_id, claim.attempt), bytes(result_bytes))
    if await store.attempts.finish(claim, Progress(), ending) != "succeeded":
        await store.bucket.delete(key)
    return await store.jobs.read("ann", claim.job_id)


async def call(store, blob, **fields):
    """As the SDK's blocking call."""
    job_id = await submit(store, blob, "cache", **fields)
    await work(store)
    await store.blobs.room.trim("ann", downloaded=job_id)
    return job_id


def on_disk(cluster):
    return {
        path.name: path.stat().st_size
        for path in (cluster.blobs / "v1/ann").glob("*/*")
        if path.parent.name in ("blobs", "results")
    }


def is_stored(cluster, blob):
    return digest(blob).removeprefix("sha256:") in on_disk(cluster)


async def test_the_cache_keeps_the_newest_half_of_the_quota(store, cluster):
    jobs = [await call(store, content(step)) for step in range(20)]
    assert sum(on_disk(cluster).values()) == QUOTA // 2
    assert [(await store.jobs.read("ann", it)).result_evicted for it in jobs] == [True] * 17 + [False] * 3
    assert [is_stored(cluster, content(step)) for step in (17, 18, 19)] == [False, True, True]


async def test_any_other_use_keeps_a_file(store, cluster):
    await upload(store, content("uploaded first"), "keep")
    await call(store, content("uploaded first"))
    await call(store, content("asked for later"))
    await store.blobs.renew("ann", digest(content("asked for later")))
    await call(store, content("submitted later"))
    await submit(store, content("submitted later"), "keep")
    submitted = await work(store)
    tagged = await call(store, content("tagged"), tags=["mine"])
    for step in range(10):
        await call(store, content(step))
    names = "uploaded first", "asked for later", "submitted later", "tagged"
    assert all(is_stored(cluster, content(name)) for name in names)
    assert {f"{submitted.id}.1", f"{tagged}.1"} <= on_disk(cluster).keys()


async def test_a_job_that_has_not_ended_keeps_files_larger_than_the_cache(store, cluster):
    await upload(store, coming := content("for a job still to come", 200), "cache")
    await submit(store, large := content("large", 600), "cache")
    await store.blobs.room.trim_all()
    with pytest.raises(Refusal, match="needs this blob"):
        await store.blobs.delete("ann", digest(large))
    assert is_stored(cluster, large)
    await work(store)
    await store.blobs.room.trim_all()
    assert (is_stored(cluster, large), is_stored(cluster, coming)) == (False, True)


async def test_a_refusal_lets_go_of_what_was_held_for_the_job(store):
    await upload(store, content("first half", 600), "cache")
    with pytest.raises(Refusal, match="MAX_TENANT_BYTES"):
        await upload(store, content("second half", 600), "cache")
    await upload(store, content("another job's", 600), "cache")


async def test_the_cache_makes_way_but_not_in_vain(store, cluster):
    first = await call(store, content(0))
    with pytest.raises(Refusal):
        await upload(store, content("too large", QUOTA + 1), "keep")
    assert sum(on_disk(cluster).values()) == 200
    await submit(store, content("kept"), "keep")
    assert (await work(store, 850)).status == "succeeded"
    assert (await store.jobs.read("ann", first)).result_evicted


async def test_a_result_past_the_quota_fails_its_job_and_deleting_makes_room(store):
    await submit(store, content(0), "keep")
    kept = await work(store, 500)
    await submit(store, content(0), "keep")
    assert (await work(store, 500)).error.code == "storage_full"
    await store.jobs.forget("ann", kept.id)
    await store.blobs.delete("ann", digest(content(0)))
    await upload(store, content("all of it", QUOTA), "keep")


@pytest.mark.parametrize("seed", range(3))
async def test_the_counts_are_what_is_on_disk_and_no_job_loses_a_file(store, cluster, seed):
    draw, waiting, ended = random.Random(seed), {}, []
    for step in draw.choices(["submit", "work", "release", "forget", "delete", "expire"], [5, 5, 4, 1, 2, 1], k=150):
        blob = content(name := draw.randrange(12), 20 + 15 * name)
        try:
            if step == "submit":
                waiting[await submit(store, blob, draw.choice(["cache", "cache", "keep"]))] = blob
            elif step == "work" and waiting:
                ended.append((await work(store, draw.randrange(1, 200))).id)
                del waiting[ended[-1]]
            elif step == "release" and ended:
                await store.blobs.room.trim("ann", downloaded=draw.choice(ended))
            elif step == "forget" and ended:
                await store.jobs.forget("ann", ended.pop(0))
            elif step == "delete":
                await store.blobs.delete("ann", digest(blob))
            elif step == "expire":
                await store.blobs.expire("ann", [digest(blob)], 100, 10)
        except Refusal as refusal:
            if refusal.code not in ("storage_full", "not_found", "conflict"):
                raise
        files, figures = on_disk(cluster), (await store.metrics.figures("ann"))["ann"]
        assert figures.blob_bytes + figures.result_bytes == sum(files.values()) <= QUOTA
        cached = [name.removeprefix("sha256:") for name in cluster.redis.zrange("gs:cache:ann", 0, -1)]
        assert figures.cache_bytes == sum(size for name, size in files.items() if name.removesuffix(".1") in cached)
        assert all(is_stored(cluster, it) for it in waiting.values())


async def test_redis_refuses_new_work_while_it_can_still_finish_what_it_has(store, cluster):
    await submit(store, content(0), "keep")
    cluster.redis.config_set("maxmemory", int(1.2 * cluster.redis.info("memory")["used_memory"]))
    with pytest.raises(Refusal, match="Redis holds") as caught:
        await submit(store, content(1), "keep")
    assert (caught.value.code, is_stored(cluster, content(1))) == ("storage_full", False)
    await store.jobs.forget("ann", (await work(store)).id)
    cluster.redis.config_set("maxmemory", 0)
    await submit(store, content(1), "keep")


async def test_a_brief_list_reads_little_of_a_large_record(store):
    await submit(store, content(0), "keep")
    values = {"loss": 0.5, "parameters": [f"layer{at}.weight" for at in range(2000)]}
    ending = Ending(values=values, warnings=["a" * 1000, "b"])
    await store.attempts.finish(await store.attempts.claim("cpu", "slot"), Progress(), ending)
    (brief,), (whole,) = [(await store.jobs.page("ann", {}, 5, None, brief=it)).items for it in (True, False)]
    assert (brief.values, len(brief.warnings), whole.values) == ({"loss": 0.5}, 2, values)
    assert len(brief.model_dump_json()) < 1200


async def test_the_cache_makes_way_for_a_saved_state(store):
    for number in range(2):
        await call(store, content(number))
    await submit(store, content("long"), "keep")
    claim = await store.attempts.claim("cpu", "slot")
    fitting, too_large = (SavedState(name=str(size), size=size, digest="", spent_s=0) for size in (900, 901))
    assert await store.attempts.note_state(claim, fitting) is None
    assert "past their limit" in await store.attempts.note_state(claim, too_large)


async def test_of_the_states_that_an_attempt_was_storing_as_it_ended_only_the_jobs_own_stays(store, cluster):
    await submit(store, content("long"), "keep")
    claim = await store.attempts.claim("cpu", "slot")
    for name in ("recorded", "cut-short"):
        await store.bucket.put(state_key("ann", name), b"state")
    await store.attempts.note_state(claim, SavedState(name="recorded", size=5, digest="", spent_s=0))
    await store.attempts.finish(claim, Progress(), Ending(), keeps_state=True)
    await store.attempts.disown_states(claim, ["recorded", "cut-short"])
    await store.attempts.delete_dropped()
    assert [path.name for path in (cluster.blobs / "v1/ann/states").iterdir()] == ["recorded"]
