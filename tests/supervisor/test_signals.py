"""Signals to all of a worker's processes, and processes of a slot that are stopped or hung."""

import os
import signal
import time
from contextlib import suppress

import psutil
import pytest
import torch

import gradserve
from tests.cluster import Cluster, eventually, is_running
from tests.devices.fixtures import patched
from tests.supervisor.test_durability import Running, Slow
from tests.worker.faults import BATCH, Sound, assert_serves, blamed
from tests.worker.holding import Held, let_go
from tests.worker.processes import at_rest

LEASE_SECONDS, GRACE_SECONDS = 7, 3
HEARD = "gs:alive:heard"  # when leases were last checked, while a job runs
# SIGWINCH puts a zygote or a sandbox to sleep, as a deadlock would. While a file says so, no zygote starts.
# A test has longer than usual between two kills that are to count as one.
CAN_HANG = """
import os, signal, sys, time
if "gradserve_worker.sandbox" in sys.orig_argv:
    signal.signal(signal.SIGWINCH, lambda *_: time.sleep(1e6))
    if os.path.exists(os.path.join(os.path.dirname(__file__), "broken")):
        os._exit(1)
else:
    from gradserve_worker.supervisor.sandboxes import handle, watchdog
    watchdog.HUNG_SECONDS = 3
    handle.GROUP_KILL_SECONDS *= 6
"""


class ImportsALibrary(Sound):
    def act(self):
        import scipy.stats  # noqa: F401

        print(os.getppid())


class HangsItselfUp(Sound):
    def act(self):
        os.kill(os.getpid(), signal.SIGHUP)  # here


def send(processes, *numbers):
    for number in numbers:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def plain_job(client):
    """It has no code of its own, so it runs in the warm sandbox."""
    model = torch.nn.Linear(4, 2)
    result = client.submit("grad", model, BATCH[0], loss="sum").result(timeout=90)
    torch.testing.assert_close(result.grad["bias"], torch.full([2], 3.0))
    return result


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("signals"), lease_seconds=LEASE_SECONDS) as cluster:
        cluster.patch = tmp_path_factory.mktemp("patch")
        cluster.service, cluster.worker = cluster.start_service(), None
        yield cluster


@pytest.fixture
def worker(parts):
    if parts.worker is None or parts.worker.poll() is not None:
        parts.worker = parts.start_worker(patched(parts.patch, CAN_HANG))
    return psutil.Process(parts.worker.pid)


@pytest.fixture
def sdk(parts, worker):
    with parts.client() as client:
        yield client


def test_a_job_outlives_stop_signals_to_its_own_process_and_its_zygote(sdk, worker):
    running = Running(sdk, Held())
    send(worker.children(recursive=True), signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    running.assert_right(attempts=[1])


def test_a_job_that_signals_itself_has_crashed(sdk):
    assert blamed(sdk, HangsItselfUp(), gradserve.Crashed).details["signal"] == "SIGHUP"


@pytest.mark.parametrize("frozen", ["zygote", "sandboxes", "all"])
def test_stopped_processes_cost_no_attempt(sdk, worker, frozen):
    plain_job(sdk)
    (zygote,) = worker.children()
    groups = {"zygote": [zygote], "sandboxes": zygote.children(), "all": [zygote, *zygote.children()]}
    send(groups[frozen], signal.SIGSTOP)
    assert plain_job(sdk).record.attempts == 1
    assert [assert_serves(sdk, isolation="fresh").record.attempts for _ in range(4)] == [1] * 4


def test_a_stopped_nursery_is_woken(sdk, worker):
    def forker():
        job = sdk.submit("grad", ImportsALibrary(), BATCH, loss="cross_entropy")
        assert job.result(timeout=90).record.attempts == 1
        return psutil.Process(int(job.logs().split()[-1]))

    forker()
    nursery = forker()
    assert nursery.parent().parent() == worker
    send([nursery, *nursery.children()], signal.SIGSTOP)
    assert [forker() for _ in range(3)] == [nursery] * 3


def test_a_job_that_is_stopped_goes_on(sdk):
    running = Running(sdk, Held())
    running.sandbox.suspend()
    running.assert_right(attempts=[1])


def test_a_job_is_not_out_of_time_for_having_been_suspended(sdk, worker):
    running = Running(sdk, Held(), limits={"run_s": 5.5})
    family = [worker, *worker.children(recursive=True)]
    send(family, signal.SIGSTOP)
    time.sleep(5)  # its log took a second to come, so its deadline passes meanwhile
    send(family, signal.SIGCONT)
    eventually(lambda: running.job.record.attempts == 2 or running.job.status == "failed")
    running.assert_right(attempts=[2])
    assert is_running(running.zygote)


def test_a_job_keeps_its_lease_when_the_whole_machine_is_suspended(parts, sdk, worker):
    running = Running(sdk, Held())
    eventually(lambda: parts.redis.exists(HEARD))  # the service has seen it run
    family, others = [worker, *worker.children(recursive=True)], [parts.redis_process, parts.service]
    send([*others, *family], signal.SIGSTOP)
    time.sleep(LEASE_SECONDS + 0.5)
    woken = time.time()
    send(others, signal.SIGCONT)
    eventually(lambda: float(parts.redis.get(HEARD) or "inf") > woken)  # the service is the first to wake
    send(family, signal.SIGCONT)
    time.sleep(GRACE_SECONDS)  # which must not be all that keeps the lease
    running.assert_right(attempts=[1])


def test_a_job_may_sleep_for_longer_than_a_hang_takes(sdk):
    model = Slow()
    model.seconds = 4.5
    Running(sdk, model).assert_right(attempts=[1])


def test_a_hung_warm_sandbox_is_killed_and_its_job_runs_again(sdk, worker):
    plain_job(sdk)
    (zygote,) = worker.children()
    before = at_rest(zygote)
    plain_job(sdk)
    after = at_rest(zygote)
    send([sandbox for sandbox in before if after.get(sandbox) != before[sandbox]], signal.SIGWINCH)
    assert plain_job(sdk).record.attempts > 1


def test_a_hung_zygote_is_replaced_and_a_slot_that_gets_no_other_says_so(parts, sdk, worker):
    (zygote,) = worker.children()
    (parts.patch / "broken").touch()
    zygote.send_signal(signal.SIGWINCH)
    eventually(lambda: not is_running(zygote))
    job = sdk.submit("grad", Sound(), BATCH, loss="cross_entropy")
    assert "no sandbox starts" in eventually(lambda: sdk.workers()[0].fault)
    assert parts.http.get("/readyz").status_code == 503
    (parts.patch / "broken").unlink()
    assert job.result(timeout=90).record.attempts == 2
    eventually(lambda: parts.http.get("/readyz").is_success)


def test_a_worker_finishes_its_job_when_all_its_processes_get_sigterm_and_sighup(parts, sdk, worker):
    running = Running(sdk, Held())
    send([*worker.children(recursive=True), worker], signal.SIGTERM, signal.SIGHUP)
    assert "stopping" in eventually(lambda: sdk.workers()[0].fault)
    let_go(running.job.logs())
    assert parts.worker.wait(60) == 0
    running.assert_right(attempts=[1])


def test_a_second_sigterm_stops_a_worker_at_once_and_its_stopped_zygote_too(parts, sdk, worker):
    running = Running(sdk, Held())
    worker.terminate()
    eventually(lambda: sdk.workers()[0].fault)
    family = worker.children(recursive=True)
    send(family, signal.SIGSTOP)
    worker.terminate()
    assert parts.worker.wait(60) == -signal.SIGTERM
    eventually(lambda: not any(map(is_running, family)))
    running.job.cancel()


def test_a_job_is_not_blamed_when_it_is_the_first_of_all_to_be_killed(parts, sdk, worker):
    running = Running(sdk, Held())
    running.sandbox.kill()
    time.sleep(0.1)
    parts.kill(parts.worker)
    assert running.job.status == "running"
