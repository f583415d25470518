"""Real kills and freezes of each part, in the middle of a job."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import gradserve
from tests.cluster import Cluster, eventually, is_running
from tests.worker import faults
from tests.worker.faults import BATCH, Sound, assert_serves
from tests.worker.holding import Held, is_held, let_go, release


class Slow(Sound):
    seconds = 2.5

    def act(self):
        print(os.getpid())
        time.sleep(self.seconds)


class Running:
    """A job that a sandbox has started, and the processes behind it."""

    def __init__(self, client, model=None, **fields):
        self.model = model or Slow()
        self.job = client.submit("grad", self.model, BATCH, loss="cross_entropy", **fields)
        self.sandbox = psutil.Process(int(eventually(lambda: self.job.logs().split(), within=90)[-1]))
        self.zygote = self.sandbox.parent()
        self.worker = self.zygote.parent()

    def assert_right(self, attempts):
        release(self.job)
        result = self.job.result()
        loss = torch.nn.functional.cross_entropy(torch.nn.Linear.forward(self.model, BATCH[0]), BATCH[1])
        torch.testing.assert_close(result.grad["weight"], torch.autograd.grad(loss, self.model.weight)[0])
        assert result.record.attempts in attempts
        return result.record


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("durable"), lease_seconds=6) as cluster:
        cluster.service, cluster.worker = cluster.start_service(), cluster.start_worker()
        yield cluster


@pytest.fixture
def sdk(parts):
    with parts.client() as client:
        yield client


def test_a_killed_workers_job_runs_again_and_nothing_of_it_stays(parts, sdk):
    running = Running(sdk, Held())
    orphans, scratch = running.worker.children(recursive=True), running.zygote.cwd()
    parts.kill(parts.worker)
    eventually(lambda: not any(map(is_running, orphans)))
    assert not os.path.exists(scratch)  # noqa: PTH110
    eventually(lambda: running.job.status == "queued")
    parts.worker = parts.start_worker()
    running.assert_right(attempts=[2])
    eventually(lambda: not parts.drafts())


def test_a_blocking_call_rides_out_a_killed_service(parts, sdk):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(sdk.grad, Held(), BATCH, loss="cross_entropy", tags="rides")
        job = sdk.job(eventually(lambda: sdk.jobs(tag="rides", status="running"))[0].id)
        eventually(lambda: is_held(job))
        log = job.logs()
        parts.kill(parts.service)
        let_go(log)
        parts.service = parts.start_service()
        assert [record.id for record in sdk.jobs(tag="rides")] == [call.result().id]


def test_running_and_queued_jobs_outlive_a_killed_redis(parts, sdk):
    running = Running(sdk, Held())
    queued = [sdk.submit("grad", Sound(), BATCH, loss="cross_entropy") for _ in range(3)]
    parts.kill(parts.redis_process)
    assert parts.http.get(f"/v1/jobs/{running.job.id}").json()["code"] == "unavailable"
    parts.redis_process = parts.start_redis()
    running.assert_right(attempts=[1, 2])
    assert [job.wait(60).status for job in queued] == ["succeeded"] * 3


def test_a_killed_zygote_costs_an_attempt_and_takes_its_sandboxes_along(sdk):
    running = Running(sdk, Held())
    sandboxes = running.zygote.children()
    running.zygote.kill()
    eventually(lambda: not any(map(is_running, sandboxes)))
    running.assert_right(attempts=[2])


def test_a_frozen_worker_that_wakes_cannot_overwrite_the_result(parts, sdk):
    running = Running(sdk, Held())
    frozen = parts.worker
    frozen.send_signal(signal.SIGSTOP)
    let_go(running.job.logs())  # so that it wakes to an answer
    parts.worker = parts.start_worker()
    record = running.assert_right(attempts=[2])
    frozen.send_signal(signal.SIGCONT)
    eventually(lambda: re.search(f"attempt abandoned.*{record.id}", parts.log.read_text()))
    assert running.assert_right(attempts=[2]).model_dump() == record.model_dump()
    assert [path.name for path in parts.blobs.glob(f"v1/*/results/{record.id}*")] == [f"{record.id}.2"]
    frozen.terminate()
    assert frozen.wait(30) == 0


def test_the_zygote_holds_the_deadline_for_a_frozen_worker(parts, sdk):
    running = Running(sdk, faults.Sleeps(), limits={"run_s": 4})
    parts.worker.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: not is_running(running.sandbox))
    finally:
        parts.worker.send_signal(signal.SIGCONT)
    with pytest.raises(gradserve.JobTimeout):
        running.job.result(timeout=60)


def test_a_job_whose_worker_is_lost_three_times_fails(sdk):
    job, seen = sdk.submit("grad", faults.Sleeps(), BATCH, loss="cross_entropy"), set()
    for _ in range(3):
        pid = eventually(lambda: set(job.logs().split()[-1:]) - seen, within=60).pop()
        seen.add(pid)
        psutil.Process(int(pid)).parent().kill()
    with pytest.raises(gradserve.WorkerLost) as caught:
        job.result(timeout=60)
    assert (caught.value.retryable, job.record.attempts) == (True, 3)
    assert caught.value.hint
    assert_serves(sdk)


def test_sigterm_finishes_the_job_in_hand_and_takes_no_other(parts, sdk):
    running = Running(sdk, Held())
    waiting = sdk.submit("grad", Sound(), BATCH, loss="cross_entropy")
    family = running.worker.children(recursive=True)
    parts.worker.terminate()
    eventually(lambda: any(slot.fault for slot in sdk.workers()))  # it has heard
    let_go(running.job.logs())
    assert parts.worker.wait(60) == 0
    running.assert_right(attempts=[1])
    assert (waiting.status, waiting.record.attempts) == ("queued", 0)
    eventually(lambda: not any(map(is_running, family)))
    assert sdk.workers() == []
    parts.worker = parts.start_worker()
    assert waiting.wait(60).status == "succeeded"
