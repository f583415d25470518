"""One job on several slots of a worker."""

import ctypes
import os
import socket
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import gradserve
from tests.cluster import Cluster, eventually
from tests.sandbox.sharing.jobs import LOSS, ON_DEVICES, assert_same_answer, batches, network

pytestmark = pytest.mark.filterwarnings("ignore::gradserve.JobWarning")


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("devices")) as cluster:
        cluster.start_service()
        cluster.worker = cluster.start_worker(cpu_slots=2)
        eventually(lambda: cluster.redis.zcard("gs:alive:cpu") == 2, within=90)
        yield cluster


@pytest.fixture(scope="module")
def client(parts):
    with parts.client() as client:
        yield client


class Troubled(nn.Linear):
    """A batch of two samples has the trouble, and goes to the second device."""

    def __init__(self, trouble):
        super().__init__(3, 3, dtype=torch.float64)
        self.trouble = trouble

    def forward(self, x):
        if len(x) == 2 and self.trouble == "crash":
            ctypes.string_at(0)
        if len(x) == 2 and self.trouble == "hang":
            time.sleep(600)
        if len(x) == 2 and self.trouble == "memory":
            torch.ones(2**28)
        return super().forward(x)


def ranks(parts):
    """The worker's processes that have a TCP connection."""
    found = []
    for process in psutil.Process(parts.worker.pid).children(recursive=True):
        try:
            found += [process] if process.net_connections("tcp") else []
        except (psutil.NoSuchProcess, psutil.AccessDenied):  # it is ending
            continue
    return found


@pytest.mark.parametrize("name", ON_DEVICES)
def test_the_answer_is_that_of_one_device(client, name):
    assert_same_answer(client, name, devices=2)


def test_a_device_may_have_no_batch_or_no_label_and_a_file_many_batches(client, tmp_path):
    model, data = network(nn.Dropout()), batches([2, 3, 4])
    data[0][1].fill_(-100)
    torch.save(data, tmp_path / "batches.pt")
    for some in (data[1:2], data, tmp_path / "batches.pt"):
        for kind, name in [("eigen", "eigenvalues"), ("grad", "grad")]:
            one, two = (getattr(client.run(kind, model, some, seed=1, devices=count, **LOSS), name) for count in (1, 2))
            torch.testing.assert_close(two, one)


@pytest.mark.parametrize(
    ("trouble", "error", "line", "limits"),
    [
        ("crash", gradserve.Crashed, "string_at", {}),
        ("hang", gradserve.JobTimeout, "sleep", {"run_s": 3.5}),
        ("memory", gradserve.OutOfMemory, "ones", {"memory_mib": 200}),
    ],
)
def test_a_ranks_trouble_ends_the_job_with_its_own_line(client, parts, trouble, error, line, limits):
    with pytest.raises(error) as caught:
        client.eigen(
            Troubled(trouble),
            batches([3, 2]),
            objective=lambda model, batch: model(batch[0]).square().sum(),
            devices=2,
            limits=limits,
        )
    assert (caught.value.details["rank"], line in caught.value.where["code"]) == (1, True)
    eventually(lambda: not ranks(parts))
    assert not any(slot.busy for slot in client.workers())


def test_running_ranks_are_confined_listen_to_nothing_and_can_be_canceled(client, parts):
    job = client.submit("eigen", Troubled("hang"), batches([3, 2]), devices=2, **LOSS)
    eventually(lambda: job.record.status == "running" and len(ranks(parts)) == 2)

    def is_held(rank):
        statuses = Path(f"/proc/{rank.pid}/task").glob("*/status")
        try:
            filtered = ["Seccomp:\t2" in status.read_text() for status in statuses]
        except (FileNotFoundError, ProcessLookupError):  # a thread has ended
            return False
        return len(filtered) > 1 and all(filtered)

    eventually(lambda: all(map(is_held, ranks(parts))))
    assert {link.status for rank in ranks(parts) for link in rank.net_connections("tcp")} == {"ESTABLISHED"}
    assert [slot.busy for slot in client.workers()] == [True, True]
    job.cancel()
    eventually(lambda: not ranks(parts))


def test_a_rank_may_do_no_more_than_any_sandbox(client):
    def refusals(model, batch):
        attempts = (socket.socket, lambda: os.listdir("/sys/class/net"), lambda: Path("/etc/passwd").read_bytes())  # noqa: PTH208
        for attempt in attempts:
            try:
                attempt()
            except PermissionError:
                continue
            raise AssertionError(attempt)
        assert not torch.distributed.is_initialized()
        return model(batch[0]).sum()

    assert client.grad(network(), batches([2, 2]), objective=refusals, devices=2).grad


def test_gangs_and_small_jobs_all_get_their_turn(client):
    model, data = network(), client.upload(batches())
    jobs = [client.submit("grad", model, data, devices=1 + number % 2, **LOSS) for number in range(8)]
    records = [job.wait(60) for job in jobs]
    assert [(record.status, record.attempts) for record in records] == [("succeeded", 1)] * 8
    assert records[1].ended_at < records[-2].ended_at


def test_more_devices_than_any_worker_has_are_refused_at_once(client):
    with pytest.raises(gradserve.RequestError, match="devices: it is 3, and no worker has more than 2"):
        client.eigen(network(), batches(), devices=3, **LOSS)
