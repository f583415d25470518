"""What would outlast a power cut, read from the order of system calls."""

import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from pydantic import SecretStr
from torch import nn

from gradserve._transport import flows
from gradserve.admin.doctor.redis import check_redis
from gradserve_common.settings import Settings
from tests.cluster import Cluster, eventually, free_port
from tests.worker.faults import BATCH
from tests.worker.holding import Held, release

CALLS = "fsync,fdatasync,rename,renameat,renameat2,write,writev,sendto,sendmsg"
LINE = re.compile(r"(\d+\.\d+) (\w+)\((.*) <(\d+\.\d+)>")


class Call(NamedTuple):
    start: float
    end: float
    name: str
    text: str


class Traced(Cluster):
    def __init__(self, folder):
        self._traces = folder / "traces"
        self._traces.mkdir()
        super().__init__(folder)

    def _start(self, command, environment, stdin=b""):
        options = ["-D", "-ff", "-ttt", "-T", "-y", "-s", "100000", "--seccomp-bpf", "-e", f"trace={CALLS}"]
        return super()._start(["strace", *options, "-o", self._traces / "of", *command], environment, stdin)

    def calls(self, since):
        lines = (LINE.fullmatch(line) for path in self._traces.iterdir() for line in path.read_text().splitlines())
        calls = (Call(float(it[1]), float(it[1]) + float(it[4]), it[2], it[3]) for it in lines if it)
        return sorted(call for call in calls if call.start >= since)

    def first(self, since, *words):
        return eventually(lambda: [it for it in self.calls(since) if all(word in it.text for word in words)])[0]

    def synced(self, since, until):
        syncs = [call for call in self.calls(since) if "sync" in call.name and call.end <= until]
        return {Path(re.search("<(.*?)>", call.text)[1]) for call in syncs}

    def assert_file_is_safe(self, path, since, until):
        named = self.first(since, f'"{path}"')
        assert {path, path.parent} <= self.synced(named.end, until)
        assert set(path.parents[:4]) <= self.synced(0, until)

    def assert_job_is_safe(self, job_id, since):
        """Before its 202 began to be sent."""
        answer = self.first(since, "HTTP/1.1 202", job_id)
        logged = self.first(since, ".aof>", job_id, "confirmed")
        assert any(path.suffix == ".aof" for path in self.synced(logged.end, answer.start))
        for digest in self.redis.hget(f"gs:job:{job_id}", "blobs").split()[::2]:
            self.assert_file_is_safe(self.blobs / "v1/default/blobs" / digest[7:], since, answer.start)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    if not shutil.which("strace") or subprocess.run(["strace", "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs strace, and leave to trace")
    with Traced(tmp_path_factory.mktemp("traced").resolve()) as cluster:
        cluster.start_service()
        cluster.start_worker()
        yield cluster


@pytest.fixture
def parts(traced):
    traced.redis.config_set("appendfsync", "no")
    return traced


def send(parts, url="", **headers):
    """A job that no worker takes, with a file of its own."""
    job = '{"kind": "interp1d", "device": "cuda", "data": [{"part": "b"}]}'
    reply = parts.http.post(f"{url}/v1/jobs", files={"job": (None, job), "b": os.urandom(50)}, headers=headers)
    assert reply.status_code == 202
    return reply.json()["id"]


def test_a_blocking_call_syncs_nothing_and_a_submit_syncs_what_it_left(parts, monkeypatch):
    monkeypatch.setattr(flows, "FIRST_WAIT_SECONDS", 60)  # a call that outlasts it gets a 202
    since, model, batch = time.time(), nn.Linear(1200, 1000), torch.randn(2, 1200)
    with parts.client() as client:
        client.submit("grad", nn.Linear(2, 2), torch.randn(2, 2), loss="sum").wait(60)  # the worker is warm
        began = time.time()
        client.grad(model, batch, loss="sum")
        client.grad(nn.Linear(2, 2), [(torch.randn(1, 2), torch.randn(1, 2))] * 2, loss="mse", spread=2)
        assert not parts.synced(began, time.time())
        job = client.submit("grad", model, batch, loss="sum")
        job.wait(60)
    parts.assert_job_is_safe(job.id, since)
    recorded = parts.first(since, ".aof>", job.id, "succeeded")
    answered = parts.first(since, "HTTP/1.1 202", job.id)
    result = parts.blobs / f"v1/default/results/{job.id}.1"
    parts.assert_file_is_safe(result, since, max(recorded.start, answered.start))
    assert parts.redis.config_get("appendfsync") == {"appendfsync": "no"}


def test_a_wait_that_ends_in_a_202_is_on_disk_and_so_is_its_later_result(parts):
    since = time.time()
    parts.assert_job_is_safe(send(parts, Prefer="wait=0.05"), since)
    with parts.client(progress=True) as client, ThreadPoolExecutor() as pool:  # its first wait is short
        calling = pool.submit(client.grad, Held(), BATCH, loss="cross_entropy", tags="held")
        (record,) = eventually(lambda: client.jobs(tag="held"))
        parts.first(since, "HTTP/1.1 202", record.id)
        release(client.job(record.id))
        result = calling.result()
    parts.assert_job_is_safe(result.id, since)
    recorded = parts.first(since, ".aof>", result.id, "succeeded")
    parts.assert_file_is_safe(parts.blobs / f"v1/default/results/{result.id}.1", since, recorded.start)


def test_two_services_do_not_undo_each_others_syncs(parts):
    other = parts.start_service(port=(port := free_port()))
    since = time.time()
    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(lambda url: send(parts, url), ["", f"http://127.0.0.1:{port}"] * 12))
    calls = parts.calls(since)
    for job_id in ids:
        logged = next(it for it in calls if all(word in it.text for word in (".aof>", job_id, "confirmed")))
        answer = parts.first(since, "HTTP/1.1 202", job_id)
        assert any(
            "sync" in it.name and ".aof>" in it.text and logged.end <= it.start <= it.end <= answer.start
            for it in calls
        )
    parts.kill(other)  # no sooner, or strace could miss the end of its last answer
    assert parts.redis.config_get("appendfsync") == {"appendfsync": "no"}


@pytest.mark.parametrize("policy", ["always", "everysec"])
def test_an_operators_policy_is_used_and_left_as_it_is(parts, policy):
    parts.redis.config_set("appendfsync", policy)
    since = time.time()
    parts.assert_job_is_safe(send(parts), since)
    assert parts.redis.config_get("appendfsync") == {"appendfsync": policy}


def test_a_switch_that_a_dead_service_left_is_undone(parts):
    parts.redis.config_set("appendfsync", "always")
    parts.redis.set("gs:syncing", 1)
    other = parts.start_service(port=free_port())
    eventually(lambda: parts.redis.config_get("appendfsync") == {"appendfsync": "no"})
    parts.kill(other)


def test_a_redis_that_offers_nothing_still_serves_and_the_doctor_says_so(cluster):
    def warnings():
        findings = check_redis(Settings(redis_url=SecretStr(cluster.settings["redis_url"])))
        return " ".join(it.message for it in findings if (it.part, it.status) == ("redis", "warning"))

    assert "power cut" not in warnings()
    cluster.kill(cluster.redis_process)
    cluster._embedded.configuration += b"syslog-ident redis\n"
    cluster.start_redis()
    cluster.start_service()
    send(cluster)
    assert "cmdstat_config|set" not in cluster.redis.info("commandstats")
    assert "`appendfsync no`, a power cut" in warnings()
    cluster.redis.execute_command("ACL SETUSER default -config")
    send(cluster)
    assert "hides CONFIG" in warnings()


def test_a_job_that_cannot_be_put_on_disk_gets_no_202_but_its_id(cluster):
    cluster.start_service()
    job = {"kind": "interp1d", "data": [{"inline": [1]}]}
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(cluster.http.post, "/v1/jobs", json=job, headers={"Prefer": "wait=60"})
        (key,) = eventually(lambda: cluster.redis.keys("gs:job:*"))
        eventually(lambda: "job accepted" in cluster.log.read_text())
        cluster.kill(cluster.redis_process)
    reply = sending.result()
    assert (reply.status_code, reply.json()["details"]["job"]) == (503, key.removeprefix("gs:job:"))
