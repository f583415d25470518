"""`gradserve serve`, as its parts freeze or are all told to stop."""

import signal
import subprocess
import sys

import psutil
import pytest

import gradserve
from tests.cluster import eventually, free_port, is_running
from tests.supervisor.test_durability import Running
from tests.supervisor.test_signals import send
from tests.worker.faults import BATCH, Sound, assert_serves
from tests.worker.holding import Held, let_go


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """With the record that its first job had when it was accepted, as soon as the port was open."""
    port, folder = free_port(), tmp_path_factory.mktemp("served")
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "gradserve", "serve", "--port", str(port), "--device", "cpu", "--data-dir", folder]

    def first_job():
        try:
            return client.submit("grad", Sound(), BATCH, loss="cross_entropy")
        except gradserve.Unreachable:
            return None

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serve, gradserve.Client(url) as client:
        try:
            serve.first = eventually(first_job, within=90).record
            serve.stdout.readline()
            serve.client, serve.folder = client, folder
            yield serve
        finally:
            serve.kill()


def part(served, name):
    return next(child for child in psutil.Process(served.pid).children() if name in " ".join(child.cmdline()))


def test_the_first_job_is_not_told_that_there_is_no_worker(served):
    assert served.first.warnings == []
    assert served.client.job(served.first.id).wait(90).status == "succeeded"


def test_a_job_for_a_device_that_no_worker_has_is_told_so(served):
    job = served.client.submit("grad", Sound(), BATCH, loss="cross_entropy", device="cuda")
    assert job.record.warning_codes == ["no_worker"]
    job.cancel()


def test_frozen_parts_are_replaced_and_redis_is_woken(served):
    redis, worker = part(served, "-server"), part(served, "gradserve_worker")
    replaced = [part(served, "gradserve_service"), worker, *worker.children(recursive=True)]
    send([redis, *replaced], signal.SIGSTOP)
    eventually(lambda: not any(map(is_running, replaced)))
    assert_serves(served.client)
    assert is_running(redis)


def test_the_job_in_hand_is_recorded_when_every_process_gets_sigterm(served):
    running = Running(served.client, Held())
    log = running.job.logs()
    family = [psutil.Process(served.pid), *psutil.Process(served.pid).children(recursive=True)]
    send(family, signal.SIGTERM)
    let_go(log)
    assert served.wait(90) == 0
    assert not any(map(is_running, family))
    with gradserve.local(data_dir=served.folder, device="cpu") as client:
        record = client.job(running.job.id).record
        family = [psutil.Process(client.pid), *psutil.Process(client.pid).children(recursive=True)]
        send(family, signal.SIGSTOP)  # and closing does not wait for ever
    assert (record.status, record.attempts) == ("succeeded", 1)
    assert not any(map(is_running, family))
