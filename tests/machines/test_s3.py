"""The bucket, the cache and a deployment on several machines. One file, since the S3 server is slow to start."""

import asyncio
import hashlib
import os
import random
import signal
import subprocess
import sys
import time
import traceback
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
import torch
from starlette.testclient import TestClient
from torch import nn

import gradserve
from gradserve.admin.doctor.blobs import check_blobs
from gradserve_common.settings import GIB, MIB, MISCONFIGURED, Misconfigured, Settings
from gradserve_common.store import check_configured, open_store
from gradserve_common.store.blobs.index import Incoming
from gradserve_common.store.buckets import cache as cache_module
from gradserve_common.store.buckets import open_bucket, s3
from gradserve_common.store.buckets.bucket import blob_key, result_key
from gradserve_common.store.buckets.cache import Cache, Corrupt
from gradserve_common.store.database import Database
from gradserve_common.store.errors import BucketDown, BucketFull, DatabaseDown
from gradserve_common.store.sweeping import sweep_old, sweep_strays
from gradserve_service.app import create_app
from tests.cluster import eventually, free_port
from tests.machines.deployment import Machines
from tests.machines.seaweed import BUCKET, KEY_ID, SECRET
from tests.service.test_damage import flip
from tests.worker.faults import BATCH, Sound
from tests.worker.holding import Held, release

run, KIB = asyncio.run, 1024


@pytest.fixture
def url(relay):
    return f"s3://{BUCKET}/a lab/{os.urandom(4).hex()}/"


@pytest.fixture
def bucket(url, tmp_path):
    return open_bucket(url, 0, tmp_path / "drafts", patience=1)


def drafted(bucket, size):
    draft, content = bucket.draft(), random.Random(size).randbytes(size)
    Path(draft).write_bytes(content)
    return draft, content


async def read(bucket, key, size=None):
    return b"".join([piece async for piece in await bucket.stream(key, size)])


@pytest.mark.parametrize(
    ("size", "parts"),
    [(0, 0), (1, 0), (8 * MIB - 1, 0), (8 * MIB, 0), (8 * MIB + 1, 2), (16 * MIB, 2), (16 * MIB + 1, 3)],
)
def test_a_file_comes_back_whole_on_each_side_of_a_part_boundary(bucket, relay, size, parts):
    draft, content = drafted(bucket, size)
    run(bucket.adopt("file", draft, size))
    assert sum("partNumber" in request for request in relay.requests) == parts
    assert run(bucket.size("file")) == size
    assert run(read(bucket, "file", size)) == content
    assert not Path(draft).exists()
    with pytest.raises(FileNotFoundError):
        run(read(bucket, "file", size + 1))


@pytest.mark.parametrize("size", [8 * MIB + 1, 32 * GIB, 80_000 * MIB + 1, 5 * 1024 * GIB])
def test_parts_keep_to_the_limits_of_s3(size):
    assert 5 * MIB <= s3.part_bytes(size) <= 5 * GIB
    assert s3.part_bytes(size) * 10_000 >= size


def test_a_failed_or_canceled_upload_is_aborted(bucket, relay, monkeypatch):
    """Not that no part is left: a server may keep one that was on its way at that moment."""

    def aborts():
        return sum(request.startswith("DELETE") and "uploadId" in request for request in relay.requests)

    monkeypatch.setattr(s3, "ABORT_SECONDS", 60)
    draft, content = drafted(bucket, 48 * MIB)
    relay.cut = "partNumber=1&"
    with pytest.raises(BucketDown):
        run(bucket.adopt("file", draft, len(content)))
    assert aborts() == 1
    relay.reset()

    async def cancel():
        relay.hold = "partNumber"
        upload = asyncio.create_task(bucket.adopt("file", draft, len(content)))
        # A part of the first upload may still arrive, so this one's own start is awaited too.
        await asyncio.to_thread(eventually, lambda: relay.stopped and "?uploads" in "".join(relay.requests))
        upload.cancel()
        await asyncio.sleep(0)
        relay.hold = None
        await asyncio.wait([upload])

    run(cancel())
    assert run(bucket.size("file")) is None
    assert aborts() == 1


def test_a_broken_download_goes_on_from_where_it_stopped(bucket, relay):
    bucket.patience = 60
    draft, content = drafted(bucket, 5 * MIB)
    run(bucket.adopt("file", draft, len(content)))

    def end_outage():
        eventually(lambda: bucket.in_doubt)
        relay.reset()

    async def read_through_outage():
        relay.answer_bytes = 3 * MIB
        pieces = await bucket.stream("file", None)
        relay.cut = "GET"
        outage = asyncio.create_task(asyncio.to_thread(end_outage))
        received = b"".join([piece async for piece in pieces])
        await outage
        return received

    assert run(read_through_outage()) == content


def test_a_check_leaves_nothing_in_either_kind_of_bucket(bucket, tmp_path):
    async def check(bucket):
        await bucket.check()
        return [file async for file in bucket.stored_before(datetime.now(UTC) + timedelta(days=1))]

    assert run(check(bucket)) == run(check(open_bucket(str(tmp_path)))) == []


@pytest.mark.parametrize("fault", ["keys", "bucket", "endpoint", "silence"])
def test_a_fault_is_named_and_never_taken_for_a_missing_file(fault, url, relay, monkeypatch):
    words = {
        "keys": "refuses the keys",
        "bucket": "no such bucket",
        "endpoint": "refuses the conn",
        "silence": "in time",
    }
    if fault == "keys":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET + "0")
    if fault == "endpoint":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    if fault == "silence":
        monkeypatch.setattr(s3, "SILENCE_SECONDS", 0.05)
        relay.hold = BUCKET
    bucket = open_bucket("s3://absent" if fault == "bucket" else url)
    for step in (bucket.check, lambda: bucket.size("file"), lambda: read(bucket, "file")):
        with pytest.raises(BucketDown, match=words[fault]) as raised:
            run(step())
        logged = "".join(traceback.format_exception(raised.value))
        assert not any(private in logged for private in (KEY_ID, SECRET, "127.0.0.1"))


@pytest.mark.parametrize(
    ("name", "value"),
    [("AWS_ENDPOINT_URL", "127.0.0.1:1"), ("AWS_ACCESS_KEY_ID", KEY_ID + "\n"), ("AWS_CA_BUNDLE", "/absent.pem")],
    ids=["endpoint", "key", "certificates"],
)
def test_a_malformed_variable_is_named(name, value, url, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(Misconfigured, match=name):
        open_bucket(url)


def test_an_empty_variable_counts_as_unset(url, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "")
    monkeypatch.setenv("AWS_CA_BUNDLE", "")
    run(open_bucket(url).check())


def stored(bucket, size, seed=0, tenant="ann"):
    content = random.Random(seed).randbytes(size)
    digest = "sha256:" + hashlib.sha256(content).hexdigest()
    run(bucket.put(blob_key(tenant, digest), content))
    return tenant, digest, size


async def use(cache, blob):
    with await cache.open(*blob) as file:
        assert "sha256:" + hashlib.sha256(file.read()).hexdigest() == blob[1]


def cached(folder):
    return {f"sha256:{path.name}" for path in folder.glob("v1/*/cached/*")}


def test_the_cache_keeps_what_a_model_of_it_keeps(bucket, relay, tmp_path):
    """Least recently used first, and through two users of one folder."""
    blobs, draw, recent = [stored(bucket, 40 * KIB, seed) for seed in range(6)], random.Random(0), []
    caches = [Cache(bucket, tmp_path / "cache", 140 * KIB, 0) for _ in range(2)]
    for blob in draw.choices(blobs, k=60):
        relay.reset()
        run(use(draw.choice(caches), blob))
        assert len(relay.requests) == (blob not in recent)
        recent = [*(other for other in recent if other != blob), blob][-3:]
        assert cached(tmp_path / "cache") == {digest for _, digest, _ in recent}
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0


def test_what_does_not_fit_the_cache_is_served_and_not_kept(bucket, tmp_path):
    cache = Cache(bucket, tmp_path, 64 * KIB, 0)
    held, other, large = stored(bucket, 40 * KIB), stored(bucket, 40 * KIB, 1), stored(bucket, 2 * MIB)
    with run(cache.open(*held)):
        run(use(cache, other))
        run(use(cache, large))
    assert cached(tmp_path) == {held[1]}
    with pytest.raises(BucketFull, match="40,960 bytes does not fit"):
        run(use(Cache(bucket, tmp_path, GIB, 2**62), other))
    assert not cached(tmp_path)  # it gave the disk back first


def test_a_tenant_never_gets_anothers_copy(bucket, tmp_path):
    cache, blob = Cache(bucket, tmp_path, MIB, 0), stored(bucket, KIB)
    run(use(cache, blob))
    with pytest.raises(FileNotFoundError):
        run(cache.open("bob", *blob[1:]))


def test_damage_is_found_in_the_cache_and_in_the_bucket(bucket, tmp_path):
    cache, blob = Cache(bucket, tmp_path, MIB, 0), stored(bucket, KIB)
    run(use(cache, blob))
    (copy,) = tmp_path.glob("v1/ann/cached/*")
    copy.write_bytes(bytes(KIB))
    run(use(cache, blob))
    copy.unlink()
    run(bucket.put(blob_key(*blob[:2]), bytes(KIB)))
    with pytest.raises(Corrupt):
        run(use(cache, blob))
    assert not cached(tmp_path)


def test_a_large_copy_is_hashed_only_when_it_has_changed_whoever_uses_it(bucket, tmp_path, monkeypatch):
    caches, blob = [Cache(bucket, tmp_path, MIB, 0) for _ in range(2)], stored(bucket, 100 * KIB)
    hashed, has_digest = [], cache_module.has_digest
    monkeypatch.setattr(cache_module, "has_digest", lambda *given: hashed.append(1) or has_digest(*given))
    for cache in caches * 3:
        run(use(cache, blob))
    assert len(hashed) == 1
    began = time.monotonic()
    assert not run(caches[0].was_damaged(*blob, began))
    flip(*tmp_path.glob("v1/ann/cached/*"))
    run(use(caches[0], blob))
    assert run(caches[0].was_damaged(*blob, began))


def test_the_parts_of_a_killed_upload_are_swept_once_idle_and_nobody_elses(bucket, url, relay, tmp_path):
    (tmp_path / "large").write_bytes(bytes(17 * MIB))
    script = f"""import asyncio
from gradserve_common.store.buckets import open_bucket
async def main(bucket):
    keys = "v1/ann/blobs/a", "other"
    await asyncio.gather(*(bucket.adopt(key, {str(tmp_path / "large")!r}, 17 * 2**20) for key in keys))
asyncio.run(main(open_bucket({url!r})))"""
    relay.hold = "partNumber=3"
    with subprocess.Popen([sys.executable, "-c", script]) as victim:
        try:
            eventually(lambda: relay.stopped == 2)
        finally:
            victim.kill()

    def sweep(seconds_ago):
        relay.requests.clear()
        run(bucket.sweep_parts(datetime.now(UTC) - timedelta(seconds=seconds_ago)))
        return [line.split()[0] for line in relay.requests if "uploadId" in line and "partNumber" not in line]

    relay.cut, relay.hold = "partNumber", None
    assert sweep(60) == ["GET"]
    assert sweep(-60) == ["GET", "DELETE"]
    assert sweep(-60) == []
    assert [it.status for it in check_blobs(Settings(blob_url=url))] == ["ok"]


def test_slots_share_one_download_and_take_over_a_killed_one(bucket, url, relay, tmp_path):
    blob = stored(bucket, 2 * MIB)
    script = f"""import asyncio, pathlib
from gradserve_common.store.buckets import open_bucket
from gradserve_common.store.buckets.cache import Cache
asyncio.run(Cache(open_bucket({url!r}), pathlib.Path({str(tmp_path)!r}), 2**30, 0).open(*{blob!r}))"""
    relay.hold = "GET"
    with subprocess.Popen([sys.executable, "-c", script]) as victim:
        try:
            eventually(lambda: relay.stopped)
        finally:
            victim.kill()
    assert cached(tmp_path) == {blob[1] + ".part"}
    relay.reset()

    async def together():
        await asyncio.gather(*(use(Cache(bucket, tmp_path, GIB, 0), blob) for _ in range(4)))

    run(together())
    assert (len(relay.requests), cached(tmp_path)) == (1, {blob[1]})


class Slow(Sound):
    def act(self):
        print("running", [name for name in os.environ if name.startswith("AWS")])
        time.sleep(2)


@pytest.fixture(scope="module")
def machines(tmp_path_factory, seaweed, shared_relay):
    with Machines(tmp_path_factory.mktemp("machines"), seaweed, shared_relay) as machines:
        machines.service, machines.worker = machines.start_service(), machines.start_worker()
        yield machines
        assert not any(secret in machines.log.read_text() for secret in (KEY_ID, SECRET))


@pytest.fixture
def sdk(machines, relay):
    with machines.client() as client:
        yield client


def submit(client, model, **fields):
    return client.submit("grad", model, BATCH, loss="cross_entropy", env=[], **fields)


def assert_right(job, model, attempts=1):
    result = job.result(timeout=90)
    output = nn.Linear.forward(model, BATCH[0]) if isinstance(model, Sound) else model(BATCH[0])
    nn.functional.cross_entropy(output, BATCH[1]).backward()
    torch.testing.assert_close(dict(result.grad), {name: weight.grad for name, weight in model.named_parameters()})
    assert result.record.attempts == attempts


@pytest.mark.parametrize(("width", "fetches"), [(4, 1), (1000, 2)], ids=["cached", "larger than the cache"])
def test_a_result_is_an_input_through_the_cache(sdk, relay, width, fetches):
    model, x = nn.Linear(1000, width, bias=False), torch.randn(2, 1000)
    gradient = sdk.grad(model, x, loss="sum")
    for _ in range(2):
        product = sdk.jvp(model, x, vector=gradient).jvp
        torch.testing.assert_close(product, (x @ x.sum(0))[:, None].expand(2, width), rtol=1e-4, atol=1e-3)
    assert sum(line.startswith("GET") and gradient.id in line for line in relay.requests) == fetches


def test_a_model_larger_than_the_cache_is_fetched_concurrently_and_once(machines, sdk, relay):
    model = nn.Sequential(nn.Linear(4, 512), *(nn.Linear(512, 512) for _ in range(20)))
    relay.hold = "/blobs/"
    job = submit(sdk, model)
    eventually(lambda: len({request for request in relay.requests if "/blobs/" in request}) > 4)
    relay.hold = None
    assert_right(job, model)
    fetched = [request for request in relay.requests if "/blobs/" in request]
    assert len(fetched) == len(set(fetched)) > 20
    assert 0 < sum(path.stat().st_size for path in machines.folder.glob("disk-*/v1/*/cached/*")) <= 3 * MIB


@pytest.mark.parametrize("traffic", ["/blobs/", "/results/"])
def test_a_short_outage_costs_no_attempt(sdk, relay, traffic):
    relay.cut = traffic
    job = submit(sdk, model := Sound())
    eventually(lambda: max(map(relay.requests.count, relay.requests), default=0) > 3)  # beyond obstore's own repeats
    relay.reset()
    assert_right(job, model)


def test_a_long_outage_is_named_and_may_be_retried(sdk, relay):
    relay.cut = "/blobs/"
    with pytest.raises(gradserve.JobError, match=r"blob storage stayed out of service.*fetching") as raised:
        submit(sdk, Sound(), limits={"run_s": 4}).result(timeout=90)
    assert raised.value.retryable


def test_a_worker_that_alone_loses_s3_leaves_its_job_to_others(sdk, relay):
    assert_right(submit(sdk, model := Sound()), model)  # a worker that still doubts S3 would not take the next
    relay.cut = "HTTP"
    job = submit(sdk, model := Sound(), limits={"run_s": 5})
    assert "cannot use the blob storage" in eventually(lambda: sdk.workers()[0].fault)
    assert (job.status, job.record.attempts) == ("queued", 1)
    relay.reset()
    assert_right(job, model, attempts=2)
    eventually(lambda: sdk.workers()[0].fault is None)


def test_a_stalled_transfer_holds_up_neither_the_lease_nor_a_cancel(machines, sdk, relay):
    relay.hold = "/logs/"
    job = submit(sdk, model := Slow())
    eventually(lambda: relay.stopped)
    lease = machines.redis.zscore("gs:leases", job.id)
    eventually(lambda: machines.redis.zscore("gs:leases", job.id) > lease + 2)
    assert relay.stopped == 1  # so it was renewed while that one request hung
    relay.reset()
    assert_right(job, model)
    assert job.logs().startswith("running []")  # and no AWS_* variable has reached it

    relay.hold = "/results/"
    job, before = submit(sdk, Sound()), machines.log.read_text().count("attempt abandoned")
    eventually(lambda: relay.stopped)
    job.cancel()
    eventually(lambda: machines.log.read_text().count("attempt abandoned") > before)
    assert relay.stopped == 1  # it was given up before it could time out and be repeated


@pytest.mark.parametrize("way", ["blocking", "resend", "upload"])
def test_damage_in_the_bucket_heals_at_once_however_many_blobs_it_hit(machines, sdk, relay, way):
    bucket = open_bucket(machines.settings["blob_url"])
    model, data = nn.Linear(300, 2), [torch.randn(rows, 300) for rows in (2, 300, 1000)]
    with machines.client() as earlier:
        batches = earlier.upload(data)
    for payload in batches.payloads:
        run(bucket.put(blob_key("default", payload.digest), bytes(payload.size)))
    if way == "upload":
        sdk.upload(data)
    if way == "resend":
        assert sdk.submit("grad", model, batches, loss="sum").wait(60).error.code == "blob_missing"
    call = sdk.grad if way == "blocking" else lambda *args, **fields: sdk.submit("grad", *args, **fields).result(60)
    result = call(model, batches, loss="sum")
    torch.testing.assert_close(result.grad["weight"][0], torch.cat(data).sum(0), atol=1e-3, rtol=1e-3)

    run(bucket.put(result_key("default", result.id, 1), bytes(result.record.result_bytes)))
    with pytest.raises(gradserve.RequestError, match="damaged"):
        sdk.job(result.id).result()


def test_a_bad_certificate_says_so(machines):
    async def ask():
        async with Database(machines.untrusting_url) as database:
            await database.run("cache_tenants")

    with pytest.raises(DatabaseDown, match=r"certificate is not trusted: .*ssl_ca_certs"):
        run(ask())
    with pytest.raises(Misconfigured, match=r"ssl_ca_certs=/absent\.pem"):
        check_configured(Settings(redis_url=machines.untrusting_url + "?ssl_ca_certs=/absent.pem", blob_url="blobs"))


def test_a_service_that_distrusts_redis_says_so_to_any_request(machines, monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)  # this process goes on to other tests
    app = create_app(Settings(redis_url=machines.untrusting_url, blob_url=str(machines.folder / "unused")))
    with TestClient(app, "http://localhost") as http:
        reply = http.get("/v1/jobs")
    assert (reply.status_code, "certificate is not trusted" in reply.text) == (503, True)


def test_a_missing_bucket_stops_a_worker_and_shows_in_readyz(machines, relay):
    port, environment = free_port(), machines.environment(blob_url="s3://absent", device="cpu")
    command = [sys.executable, "-m", "gradserve", "worker"]
    worker = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=False)
    assert (worker.returncode, "no such bucket" in worker.stderr) == (MISCONFIGURED, True)
    service = machines.start_service(port=port, blob_url="s3://absent")
    reply = httpx.get(f"http://127.0.0.1:{port}/readyz", timeout=60, trust_env=False)
    machines.kill(service)
    assert (reply.status_code, "no such bucket" in reply.text) == (503, True)
    assert machines.http.get("/readyz").is_success


def test_machines_join_and_leave_while_jobs_run(machines, sdk):
    machines.start_service(port=(port := free_port()))
    models = [Held(), *(Sound() for _ in range(4)), Slow()]
    first = submit(sdk, models[0])
    eventually(first.logs)
    machines.kill(machines.worker)

    def lapse():
        machines.redis.zadd("gs:leases", {first.id: 0}, xx=True)
        return first.status == "queued"

    eventually(lapse)
    ids = [first.id, *(submit(sdk, model).id for model in models[1:])]
    machines.kill(machines.service)
    with gradserve.Client(f"http://127.0.0.1:{port}") as other:
        leaving = machines.start_worker()
        release(other.job(first.id))
        eventually(other.job(ids[-1]).logs)
        leaving.send_signal(signal.SIGTERM)
        for job_id, model in zip(ids, models, strict=True):
            assert_right(other.job(job_id), model, attempts=2 if job_id == first.id else 1)
    assert leaving.wait(timeout=30) == 0


def test_sweeping_empties_the_bucket(machines, relay, tmp_path):
    """Of many parts stored at once, a stray, and all that the jobs above have left."""
    settings = Settings(
        redis_url=machines.settings["redis_url"], blob_url=machines.settings["blob_url"], cache_dir=tmp_path
    )

    async def sweep():
        async with open_store(settings) as store:
            parts = [Incoming(store.bucket) for _ in range(20)]
            for part in parts:
                await part.write(os.urandom(10))
            relay.hold = "PUT"
            writing = asyncio.create_task(store.blobs.write_all("ann", parts))
            await asyncio.to_thread(eventually, lambda: relay.stopped > 8)
            relay.hold = None
            await writing
            later = datetime.now(UTC) + timedelta(days=1)
            assert len([file async for file in store.bucket.stored_before(later)]) >= 20
            await sweep_old(store, 0)
            await sweep_strays(store, -60)
            return [file async for file in store.bucket.stored_before(later)]

    assert run(sweep()) == []
