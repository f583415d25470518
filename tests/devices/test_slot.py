"""A GPU slot's processes and memory. On a real GPU these want it to themselves."""

import asyncio
import os
import time
from pathlib import Path

import psutil
import pynvml
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradserve
from gradserve_common.protocol.errors import ErrorInfo
from gradserve_common.protocol.registry import KINDS
from gradserve_worker.messages import Done
from gradserve_worker.supervisor.attempt.reruns import Manner, run_with_reruns
from tests.cluster import Cluster, eventually
from tests.devices.fixtures import needs_cuda, patched
from tests.worker import faults
from tests.worker.faults import BATCH, Sound, assert_serves, blamed
from tests.worker.processes import at_rest, processes_ended_by

LOSS = {"loss": "cross_entropy"}


class SaysItsProcess(Sound):
    def act(self):
        F.conv1d(self.weight[None], self.weight[None]).lgamma()  # cuDNN, and a kernel that is compiled on the spot
        print(os.getpid())


def process_of(client, **fields):
    return int(client.job(client.grad(SaysItsProcess(), BATCH, **LOSS, **fields).id).logs())


def test_jobs_with_code_share_no_process(accelerated_client):
    assert len({process_of(accelerated_client, isolation=how) for how in ("warm", "warm", "fresh")}) == 3


def test_jobs_with_none_share_a_warm_process(accelerated_client, record_property):
    model = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 1, 3), nn.Flatten())
    ended = processes_ended_by(accelerated_client, lambda: accelerated_client.grad(model, BATCH, **LOSS))
    record_property("Two jobs in one warm process", ended == 0)
    assert ended == 0


class ImportsSciPy(Sound):
    def act(self):
        import scipy.linalg

        print(os.getppid(), scipy.linalg.det([[2.0]]), self.weight.device.type)


def test_a_nurserys_sandbox_starts_the_device(accelerated_client):
    results = [accelerated_client.grad(ImportsSciPy(), BATCH, **LOSS) for _ in range(2)]
    (zygote, *cold), (nursery, *ahead) = (accelerated_client.job(it.id).logs().split() for it in results)
    assert zygote != nursery
    assert cold == ahead


def test_the_slot_is_confined_or_says_why_not(accelerated_client, record_property):
    (slot,) = accelerated_client.workers()
    record_property("Confinement", " ".join([" and ".join(slot.confinement) or "none", *slot.warnings]))
    assert slot.fault is None
    assert len(slot.confinement) + len(slot.warnings) == 2


def test_starting_the_device_counts_against_no_limit(accelerated_client, record_property):
    for _ in range(2):  # the second leaves no time to start it ahead
        stats = assert_serves(accelerated_client, isolation="fresh", limits={"memory_mib": 100}).stats
        record_property(
            "A tiny job in a new process", f"{stats.run_s * 1e3:.0f} ms and {stats.peak_memory_mib:.0f} MiB"
        )
        assert stats.peak_memory_mib < 100


def test_the_slot_serves_after_a_segfault(accelerated_client):
    blamed(accelerated_client, faults.Segfaults(), gradserve.Crashed)
    assert_serves(accelerated_client)


class Takes(Sound):
    def __init__(self, mib):
        super().__init__()
        self.mib = mib

    def act(self):
        torch.ones(self.mib << 18, device=self.weight.device)  # here


def taking(mib):
    """A model with no code, which leaves its sandbox warm, and its batch."""
    return nn.Sequential(nn.Upsample(size=mib << 18), nn.AvgPool1d(1 << 18), nn.PReLU()), torch.ones(1, 1, 1)


class Overreaches(Sound):
    def act(self):
        self.weight[torch.tensor([99], device=self.weight.device)]  # here


class Spreads(nn.Linear):
    """Each sample's output is a mean over so many copies, which leave it as it is."""

    def __init__(self, copies):
        super().__init__(4, 2)
        self.copies = copies

    def forward(self, x):
        return super().forward(x)[..., None].expand(-1, -1, self.copies).tanh().mean(-1)


@pytest.mark.gpu
@needs_cuda
class TestCuda:
    @pytest.fixture
    def gpu(self, clients):
        return clients("cuda")

    def test_the_limit_holds_in_a_sandbox_that_has_cached_more(self, gpu):
        gpu.grad(*taking(1024), loss="sum")
        with pytest.raises(gradserve.OutOfMemory):
            gpu.grad(*taking(1024), loss="sum", limits={"device_memory_mib": 256})

    def test_the_limit_names_the_line(self, gpu):
        error = blamed(gpu, Takes(1024), gradserve.OutOfMemory, limits={"device_memory_mib": 256})
        assert (error.details["memory"], error.details["limit_mib"]) == ("device", 256)
        gpu.grad(Takes(240), BATCH, **LOSS, limits={"device_memory_mib": 256})

    def test_an_idle_sandbox_gives_its_cache_back(self, gpu):
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        gpu.grad(*taking(6000), loss="sum")
        eventually(lambda: pynvml.nvmlDeviceGetMemoryInfo(card).used < 4000 << 20, within=10)

    def test_a_job_that_fills_the_gpu_recovers_in_pieces(self, gpu, record_property):
        total = gpu.workers()[0].device_memory_mib << 20
        x, y = torch.randn(32, 4), torch.randint(2, (32,))
        model = Spreads(total // (32 * 2 * 4) * 2 // 3)  # it holds one activation, and not that one's gradient too
        result = gpu.grad(model, (x, y), **LOSS)
        expected = torch.autograd.grad(F.cross_entropy(F.linear(x, model.weight, model.bias).tanh(), y), model.weight)
        torch.testing.assert_close(result.grad["weight"], expected[0], rtol=1e-3, atol=1e-4)
        record_property("A real out-of-memory", result.warnings[0].partition(". ")[0])
        assert "pieces" in result.warnings[0]

    def test_an_assert_has_its_line_and_the_next_job_is_served(self, gpu, record_property):
        error = blamed(gpu, Overreaches(), gradserve.ModelError, limits={})
        assert error.details["cuda_error"] == 710
        assert_serves(gpu)
        record_property("A device-side assert", f"{error.message} The next job was served.")


# A stand-in whose start takes memory, and time too once a file says so. Each process says when it starts it.
SLOW_TO_START = """
    import os, time
    from gradserve_worker.sandbox.process import rehearsal
    from gradserve_worker.sandbox.process import loop as runner
    start = runner.Runner._start_device
    def slowly(self, order):
        rehearsal.context, rehearsal.started = torch.ones(50_000_000), time.time()
        open("started", "w").close()
        time.sleep(4 if os.path.exists(os.path.join(os.path.dirname(__file__), "slow")) else 0)
        start(self, order)
    runner.Runner._start_device = slowly
"""


class SaysWhenItsDeviceStarted(Sound):
    def act(self):
        from gradserve_worker.sandbox.process import rehearsal

        print(rehearsal.started)


def started_ahead(worker):
    (zygote,) = psutil.Process(worker.pid).children()
    return sum(Path(f"/proc/{sandbox.pid}/cwd/started").exists() for sandbox in at_rest(zygote))


@pytest.mark.standin
@pytest.mark.parametrize(("state", "starts_ahead"), [("free", True), ("shared", False), ("exclusive", False)])
def test_the_device_starts_ahead_unless_that_costs_another(standin_gpu, tmp_path, state, starts_ahead):
    customised = Path(standin_gpu["PYTHONPATH"].split(os.pathsep)[0], "sitecustomize.py").read_text()
    variables = standin_gpu | patched(tmp_path / "patch", customised + SLOW_TO_START) | {"MOCK_NVML": state}
    with Cluster(tmp_path) as cluster, cluster.client() as client:
        cluster.start_service()
        worker = cluster.start_worker(variables, device="cuda")
        if starts_ahead:
            eventually(lambda: started_ahead(worker) == 1)
        else:
            time.sleep(2)  # in which it would have
            (tmp_path / "patch/slow").touch()
        sent = time.time()
        result = client.grad(SaysWhenItsDeviceStarted(), BATCH, **LOSS, limits={"memory_mib": 100, "run_s": 3})
        assert (float(client.job(result.id).logs()) < sent) == starts_ahead
        assert result.stats.peak_memory_mib < 100
        assert result.stats.run_s < 3
        if starts_ahead:  # after a job with code, two do, as for a `remote` call and its backward
            eventually(lambda: started_ahead(worker) == 2)
            sent = time.time()
            for _ in range(2):
                assert float(client.job(client.grad(SaysWhenItsDeviceStarted(), BATCH, **LOSS).id).logs()) < sent


class LooksFor(Sound):
    """It holds enough memory to be slow to exit."""

    def __init__(self, pid):
        super().__init__()
        self.pid = pid

    def act(self):
        print(os.getpid(), os.path.exists(f"/proc/{self.pid}"))  # noqa: PTH110
        torch.kept = torch.ones(2**28)


def test_a_new_sandbox_waits_for_the_last_to_exit(accelerated_client):
    if accelerated_client.workers()[0].device == "cpu":
        pytest.skip("only a GPU slot waits")
    last = 0
    for _ in range(3):
        result = accelerated_client.grad(LooksFor(last), BATCH, **LOSS, isolation="fresh")
        last, was_there = accelerated_client.job(result.id).logs().split()
        assert was_there == "False"


@pytest.mark.parametrize(
    ("is_crowded", "second"),
    [(True, Manner(without_spares=True)), (False, Manner(keep_graphs=False, pieces=2, failed_pieces=1))],
)
def test_a_job_that_a_spare_crowded_out_runs_whole_again(is_crowded, second):
    manners = []

    async def run(manner):
        manners.append(manner)
        starved = ErrorInfo(code="out_of_memory", message="", details={"memory": "device"})
        return Done(error=starved if len(manners) == 1 else None)

    assert asyncio.run(run_with_reruns(run, KINDS["grad"], lambda: is_crowded, lambda: False)).error is None
    assert manners == [Manner(), second]
