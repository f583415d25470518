"""Files that change in a folder. tests/machines has the same for S3."""

import asyncio
import hashlib
import json
import os
import time

import httpx
import psutil
import pytest
import torch
from torch import nn

import gradserve
from gradserve._transport import flows as flows
from gradserve_common.settings import MIB
from gradserve_common.store.blobs.soundness import Soundness
from gradserve_common.store.buckets import open_bucket
from gradserve_common.store.buckets.bucket import blob_key
from tests.cluster import Cluster, eventually
from tests.worker.holding import hold, release


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("damage")) as cluster:
        cluster.service, cluster.worker = cluster.start_service(), cluster.start_worker()
        yield cluster


@pytest.fixture
def sdk(parts):
    with parts.client() as client:
        yield client


def flip(path, at=-3):
    """In place, and with its times put back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at % before.st_size)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 0x40]))

    def put_times_back():
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return path.stat().st_ctime_ns != before.st_ctime_ns

    eventually(put_times_back)  # within a tick of the file system's clock, no change can be seen


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def files_of(parts, job_id):
    digests = parts.redis.hget(f"gs:job:{job_id}", "blobs").split()[::2]
    return [parts.blobs / "v1/default/blobs" / digest.removeprefix("sha256:") for digest in digests]


def result_of(parts, job_id):
    (path,) = parts.blobs.glob(f"v1/default/results/{job_id}.*")
    return path


def problem(width):
    return nn.Linear(width, 100), (torch.randn(8, width), torch.randn(8, 100))


def assert_right(result, model, batch):
    (expected,) = torch.autograd.grad(nn.functional.mse_loss(model(batch[0]), batch[1]), model.weight)
    torch.testing.assert_close(result.grad["weight"], expected)


@pytest.mark.parametrize("harm", [flip, cut, os.unlink])
@pytest.mark.parametrize("width", [4, 200, 3000])
@pytest.mark.parametrize("way", ["blocking", "submit"])
def test_sending_again_heals_all_of_a_jobs_blobs(parts, sdk, harm, width, way):
    model, batch = problem(width)
    for path in files_of(parts, sdk.grad(model, batch, loss="mse").id):
        harm(path)
    if way == "blocking":
        assert_right(sdk.grad(model, batch, loss="mse"), model, batch)
    else:
        assert_right(sdk.submit("grad", model, batch, loss="mse").result(60), model, batch)


def test_spread_uploads_again(parts, sdk):
    model, batch = problem(3000)
    for path in files_of(parts, sdk.grad(model, [batch, batch], loss="mse", spread=2).id):
        flip(path)
    assert_right(sdk.grad(model, [batch, batch], loss="mse", spread=2), model, batch)


@pytest.mark.parametrize("size", [100, 100_000, 2 * MIB])
@pytest.mark.parametrize("way", ["upload", "part"])
def test_an_upload_replaces_a_damaged_blob(parts, size, way):
    content = os.urandom(size)
    digest = parts.http.post("/v1/blobs", content=content).json()["blob"]
    path = parts.blobs / "v1/default/blobs" / hashlib.sha256(content).hexdigest()
    flip(path)
    if way == "upload":
        parts.http.post("/v1/blobs", content=content)
    else:
        parts.http.post(
            "/v1/jobs", files={"job": (None, '{"kind": "interp1d", "data": [{"part": "b"}]}'), "b": content}
        )
    assert path.read_bytes() == content
    assert parts.http.head(f"/v1/blobs/{digest}").status_code == 200
    flip(path)
    assert parts.http.head(f"/v1/blobs/{digest}").status_code == 404


def test_copies_that_arrive_together_are_stored_once(tmp_path):
    """A job that has opened the first would have to run again if another took its place."""
    bucket, content = open_bucket(str(tmp_path)), os.urandom(100_000)
    stored = []

    async def arrive(soundness):
        async def store():
            await asyncio.sleep(0.01)
            await bucket.put(key := blob_key("ann", digest), content)
            stored.append(await bucket.stamp(key))

        await soundness.store_unless_sound("ann", digest, len(content), store)

    async def together():
        soundness = Soundness(None, bucket)
        await asyncio.gather(*(arrive(soundness) for _ in range(4)))

    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    asyncio.run(together())
    assert len(stored) == 1


def test_a_queued_job_whose_request_is_damaged_is_not_run(parts):
    rows = [[1.0, float(row)] for row in range(1000)]
    model = {"format": "layers", "layers": [{"type": "Linear", "args": [2, 1]}]}
    job = {"kind": "grad", "loss": "sum", "seed": 0, "model": model, "data": [{"inline": {"input": rows}}]}
    worker = psutil.Process(parts.worker.pid)
    worker.suspend()
    try:
        job_id = parts.http.post("/v1/jobs", json=job).json()["id"]
        (path,) = files_of(parts, job_id)
        path.write_bytes(path.read_bytes().replace(b"999", b"111"))
    finally:
        worker.resume()
    wait = {"Prefer": "wait=60"}
    assert parts.http.get(f"/v1/jobs/{job_id}", headers=wait).json()["error"]["code"] == "blob_missing"
    assert parts.http.post("/v1/jobs", json=job, headers=wait).json()["status"] == "succeeded"


@pytest.mark.parametrize(
    ("harm", "status", "attempts"), [("flip", "failed", 1), ("undone", "succeeded", 2), ("chmod", "succeeded", 1)]
)
def test_a_blob_that_changes_under_a_running_job(parts, sdk, harm, status, attempts):
    def objective(model, batch):
        hold()
        return model(batch[0]).square().mean()

    model, batch = problem(3000)
    job = sdk.submit("grad", model, [batch], objective=objective)
    eventually(job.logs)
    path = max(files_of(parts, job.id), key=lambda path: path.stat().st_size)
    if harm == "flip":
        flip(path)
    elif harm == "undone":
        with path.open("r+b") as file:
            file.write(os.pread(file.fileno(), 100, 0))
    else:
        path.chmod(0o640)
    release(job)
    record = job.record
    assert (record.status, record.attempts) == (status, attempts)
    assert record.error is None or record.error.code == "blob_missing"


def test_a_large_blob_is_not_read_again_for_each_job(parts, sdk):
    model, batch = nn.Linear(2 * MIB, 1), torch.ones(1, 2 * MIB)

    def read_for_a_job():
        processes = [psutil.Process(part.pid) for part in (parts.service, parts.worker)]
        before = sum(process.io_counters().read_chars for process in processes)
        job = sdk.submit("forward", model, batch)
        job.result(60)
        return job.id, sum(process.io_counters().read_chars for process in processes) - before

    job_id, _ = read_for_a_job()
    assert read_for_a_job()[1] < 4 * MIB
    for path in files_of(parts, job_id):
        path.touch()
    assert read_for_a_job()[1] > 16 * MIB
    assert read_for_a_job()[1] < 4 * MIB


@pytest.mark.parametrize("width", [4, 1000, 12_000])
def test_a_damaged_result_is_refused_by_every_way_to_it(parts, sdk, width, tmp_path):
    job = sdk.submit("grad", *problem(width), loss="mse")
    assert job.wait(60).has_plot
    path, stored = f"/v1/jobs/{job.id}", result_of(parts, job.id)
    assert parts.http.get(f"{path}/plot.json").is_success
    time.sleep(0.05)  # a file's times come from a clock that ticks as seldom as every 10 ms
    flip(stored)
    for rest in ("result", "result?format=json", "plot.json", "plot.svg"):
        reply = parts.http.get(f"{path}/{rest}")
        assert (reply.status_code, "damaged" in reply.text) == (404, True)
    assert parts.http.get(path, headers={"Prefer": "result"}).json().get("result") is None
    for read in (job.result, lambda: job.save(tmp_path / "saved")):
        with pytest.raises(gradserve.RequestError, match="damaged"):
            read()
    assert not (tmp_path / "saved").exists()
    flip(stored)  # as if from a backup
    assert job.result().grad


def test_damage_that_nothing_betrays_cuts_the_download_short_and_is_then_refused(parts, sdk):
    """A failing disk changes no time. Here the job's end is moved past the damage."""
    job = sdk.submit("grad", *problem(12_000), loss="mse")
    job.wait(60)
    flip(result_of(parts, job.id), at=5000)
    parts.redis.hset(f"gs:job:{job.id}", "ended_at", time.time() + 60)
    with pytest.raises(httpx.TransportError):
        parts.http.get(f"/v1/jobs/{job.id}/result")
    assert parts.http.get(f"/v1/jobs/{job.id}/result").status_code == 404


@pytest.mark.parametrize("spread", [None, 2])
@pytest.mark.parametrize("loss", ["result", "record"])
def test_a_blocking_call_runs_again_if_what_it_came_for_is_lost(parts, sdk, monkeypatch, spread, loss):
    (model, batch), harmed, download = problem(1000), [], flows.download

    def harm_first(api, record, file):
        if not harmed:
            harmed.append(record.id)
            flip(result_of(parts, record.id)) if loss == "result" else parts.http.delete(f"/v1/jobs/{record.id}")
        return download(api, record, file)

    monkeypatch.setattr(flows, "download", harm_first)
    assert_right(sdk.grad(model, [batch, batch], loss="mse", spread=spread), model, batch)
    assert harmed


def test_a_result_with_no_digest_opens(parts, sdk):
    model, batch = problem(4)
    job = sdk.submit("grad", model, batch, loss="mse")
    job.wait(60)
    outcome = json.loads(parts.redis.hget(f"gs:job:{job.id}", "outcome"))
    del outcome["result_digest"]
    parts.redis.hset(f"gs:job:{job.id}", "outcome", json.dumps(outcome))
    assert_right(job.result(), model, batch)
    flip(result_of(parts, job.id), at=8)
    assert parts.http.get(f"/v1/jobs/{job.id}/result?format=json").status_code == 404


@pytest.mark.parametrize("harm", [flip, os.unlink])
def test_a_damaged_result_is_no_jobs_input(parts, sdk, harm):
    model, batch = problem(4)
    gradient = sdk.grad(model, batch, loss="mse")
    harm(result_of(parts, gradient.id))
    with pytest.raises(gradserve.InvalidData, match=f"job {gradient.id}, given as vector, is gone .* or damaged"):
        sdk.hvp(model, batch, loss="mse", vector=gradient)
