"""Jobs are driven through the store, and read back from a real service by Prometheus's own parser."""

import json
import random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gradserve_common.protocol.records import Progress, Stats
from gradserve_common.settings import Settings
from gradserve_common.store import open_store
from gradserve_common.store.queue.metrics import Metrics
from gradserve_common.store.queue.views import Ending
from tests.cluster import Cluster, eventually
from tests.service.line_job import send
from tests.store.test_queue import announce, failure, submit

pytestmark = pytest.mark.anyio
KEYS = {"ann": "the-key-of-ann", "bob": "the-key-of-bob", "operator": "the-key-of-the-operator"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, keys = tmp_path_factory.mktemp("metrics"), f"ann:{KEYS['ann']},bob:{KEYS['bob']}"
    with Cluster(folder, api_keys=keys, metrics_key=KEYS["operator"], data_dir=folder) as cluster:
        cluster.start_service()
        yield cluster


@pytest.fixture
async def store(served):
    served.redis.flushall()
    async with open_store(Settings(redis_url=served.settings["redis_url"], blob_url=str(served.blobs))) as store:
        yield store


def bearer(who):
    return {"Authorization": f"Bearer {KEYS[who]}"}


def scrape(served, who):
    """Keyed by a sample's name and its labels' values, in the order of the labels' names."""
    reply = served.http.get("/metrics", headers=bearer(who)).raise_for_status()
    assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
    samples = [sample for family in text_string_to_metric_families(reply.text) for sample in family.samples]
    found = {
        (it.name.removeprefix("gradserve_"), *dict(sorted(it.labels.items())).values()): it.value for it in samples
    }
    assert len(found) == len(samples)
    return found


def named(samples, name):
    return {key[1:]: value for key, value in samples.items() if key[0] == name}


def logged(served, job_id):
    lines = [json.loads(line) for line in served.log.read_text().splitlines() if "config from stdin" not in line]
    return [line for line in lines if line.get("job_id") == job_id and line["event"] != "job accepted"]


async def test_each_end_is_counted_once(served, store):
    for ending in (Ending(), failure("timeout")):
        await submit(store)
        claim = await store.attempts.claim("cpu", "slot")
        for _ in range(2):
            await store.attempts.finish(claim, Progress(), ending)
        await store.jobs.cancel("ann", claim.job_id)
        await store.jobs.forget("ann", claim.job_id)

    canceled = await submit(store)
    claim = await store.attempts.claim("cpu", "slot")
    for _ in range(2):
        await store.jobs.cancel("ann", canceled)
    await store.attempts.finish(claim, Progress(), Ending())

    lost = await submit(store)
    claim = await store.attempts.claim("cpu", "slot")
    for _ in range(2):
        await store.attempts.finish(claim, Progress(), failure("device_error"))
    for _ in range(2):
        claim = await store.attempts.claim("cpu", "slot")
        served.redis.zadd("gs:leases", {lost: 0})
    assert await store.attempts.claim("cpu", "slot") is None
    await store.attempts.finish(claim, Progress(), failure("timeout"))

    samples = scrape(served, "ann")
    assert named(samples, "jobs_ended_total") == {
        ("", "grad", "succeeded", "ann"): 1,
        ("timeout", "grad", "failed", "ann"): 1,
        ("", "grad", "canceled", "ann"): 1,
        ("worker_lost", "grad", "failed", "ann"): 1,
    }
    retries = {("device_error", "grad", "ann"): 1, ("worker_lost", "grad", "ann"): 1}
    assert named(samples, "job_retries_total") == retries
    assert samples["jobs_accepted_total", "ann"] == samples["job_wait_seconds_count", "cpu", "ann"] == 4
    assert samples["job_run_seconds_count", "grad", "ann"] == 3

    eventually(lambda: len(logged(served, lost)) == 4)
    story = [(line["event"], line["attempt"], line["slot"], line.get("code")) for line in logged(served, lost)]
    assert story == [
        ("lease lost", 2, "slot", None),
        ("job retried", 2, "slot", "worker_lost"),
        ("lease lost", 3, "slot", None),
        ("job ended", 3, "slot", "worker_lost"),
    ]
    assert [(line["event"], line["status"]) for line in logged(served, canceled)] == [("job ended", "canceled")]


async def test_histograms_agree_with_the_records(served, store):
    draw = random.Random(0)
    peaks = [0, 10**6, 25 * 10**5, 10**9, 10**9 + 1, 10**13, *(round(10 ** draw.uniform(4, 12)) for _ in range(40))]
    records = []
    for peak in peaks:
        await submit(store)
        claim = await store.attempts.claim("cpu", "slot")
        await store.attempts.finish(claim, Progress(), Ending(stats=Stats(peak_memory_mib=peak / 2**20)))
        records.append(await store.jobs.read("ann", claim.job_id))
    samples = scrape(served, "ann")
    buckets = named(samples, "job_peak_memory_bytes_bucket")
    assert len(buckets) == 19
    for (_, bound, _), count in buckets.items():
        assert count == sum(peak <= float(bound) for peak in peaks), bound
    assert samples["job_peak_memory_bytes_sum", "grad", "ann"] == sum(peaks)
    waits = sum(record.stats.queued_s for record in records)
    runs = sum((record.ended_at - record.started_at).total_seconds() for record in records)
    assert samples["job_wait_seconds_sum", "cpu", "ann"] == pytest.approx(waits, abs=1e-4)
    assert samples["job_run_seconds_sum", "grad", "ann"] == pytest.approx(runs, abs=1e-4)


async def test_a_tenant_cannot_tell_that_another_has_jobs(served, store):
    await announce(store, "cpu")
    before = scrape(served, "bob")
    jobs = [await submit(store, "ann") for _ in range(3)]
    await store.attempts.claim("cpu", "cpu")
    served.redis.hincrbyfloat(f"gs:job:{jobs[1]}", "created_at", -1000)
    assert scrape(served, "bob") == before
    assert served.http.get("/metrics").status_code == 401

    await submit(store, "bob")
    samples = scrape(served, "operator")
    assert (samples["jobs_queued", "cpu", "ann"], samples["jobs_queued", "cpu", "bob"]) == (2, 1)
    assert samples["jobs_running", "cpu", "ann"] == samples["slots", "cpu", "busy"] == 1
    assert samples["queue_oldest_wait_seconds", "cpu", "ann"] >= 1000
    assert samples["slot_memory_limit_bytes", "cpu", "host"] == 2**20
    assert samples["redis_memory_bytes",] > samples["blob_bytes", "ann"] > 0
    queue = Metrics(store.database).queue
    assert {pool: depth[:2] for pool, depth in (await queue(None)).items()} == {"cpu": (3, 1), "cuda": (0, 0)}
    assert (await queue("bob"))["cpu"][:2] == (1, 0)


async def test_a_real_job_is_logged_and_counted(served, store):
    worker = served.start_worker()
    record = send(served.http, bearer("ann") | {"Prefer": "wait=60"}).json()
    assert record["status"] == "succeeded"
    eventually(lambda: len(logged(served, record["id"])) == 2)
    served.kill(worker)
    started, ended = logged(served, record["id"])
    assert (
        f'"job_id": "{record["id"]}", "tenant": "ann", "kind": "grad", "event": "job accepted"'
        in served.log.read_text()
    )
    assert (started["event"], started["tenant"], started["attempt"]) == ("job started", "ann", 1)
    assert f"-{worker.pid}-" in started["slot"]
    assert (ended["event"], ended["status"], ended["slot"]) == ("job ended", "succeeded", started["slot"])
    assert ended["run_s"] == record["stats"]["run_s"]
    assert ended["queued_s"] == pytest.approx(record["stats"]["queued_s"], abs=1e-5)
    assert scrape(served, "ann")["jobs_ended_total", "", "grad", "succeeded", "ann"] == 1
    assert not [key for key in KEYS.values() if key in served.log.read_text()]
