import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradserve
from gradserve_common.settings import Settings
from gradserve_worker.supervisor.devices import plan_devices
from tests.cluster import Cluster, eventually
from tests.worker import faults
from tests.worker.faults import BATCH, Sound, assert_serves

PLAN = """
import json, pathlib, sys
from gradserve_common.settings import load_settings
from gradserve_worker.supervisor import worker
from gradserve_worker.supervisor.environment import zygote_environment
devices = worker.plan_devices(load_settings())
assert "torch" not in sys.modules
print(json.dumps([
    [d.label, zygote_environment(d, pathlib.Path())["CUDA_VISIBLE_DEVICES"], d.gpu and d.gpu.memory_mib]
    for d in devices
]))
"""
FIRST, SECOND, CPU = ["GPU-aaaa1111", 16384], ["GPU-bbbb2222", 32768], ["cpu", "", None]


@pytest.fixture(scope="module")
def two_gpus(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the mock NVML needs a C compiler")
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).with_name("mock_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def plan(variables):
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | variables
    return subprocess.run([sys.executable, "-c", PLAN], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("variables", "slots"),
    [
        ({}, [["cuda:0", *FIRST], ["cuda:1", *SECOND], CPU]),
        ({"GRADSERVE_DEVICE": "cuda:1"}, [["cuda:1", *SECOND]]),
        ({"GRADSERVE_DEVICE": "cpu", "GRADSERVE_CPU_SLOTS": "2"}, [CPU, CPU]),
        ({"GRADSERVE_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": "1,0"}, [["cuda:0", *SECOND], ["cuda:1", *FIRST]]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-bbbb"}, [["cuda:0", *SECOND], CPU]),
        ({"CUDA_VISIBLE_DEVICES": "0,-1,1"}, [["cuda:0", *FIRST], CPU]),
        ({"CUDA_VISIBLE_DEVICES": ""}, [CPU]),
    ],
)
def test_each_visible_gpu_gets_a_slot_that_sees_it_alone(two_gpus, variables, slots):
    assert json.loads(plan(two_gpus | variables).stdout) == slots


def test_asking_for_a_gpu_that_is_not_there_says_so(two_gpus):
    assert "sees 2 GPUs" in plan(two_gpus | {"GRADSERVE_DEVICE": "cuda:2"}).stderr


def test_cpu_slots_share_out_the_cores_and_the_memory():
    (whole,) = plan_devices(Settings(device="cpu"))
    halves = plan_devices(Settings(device="cpu", cpu_slots=2))
    assert [half.threads for half in halves] == [max(1, whole.threads // 2)] * 2
    assert [half.memory_mib for half in halves] == [whole.memory_mib // 2] * 2


def test_a_gpu_on_which_cuda_cannot_start_is_not_offered(cluster, two_gpus):
    cluster.start_service()
    cluster.start_worker(two_gpus | {"CUDA_VISIBLE_DEVICES": "0"}, device="auto")
    eventually(lambda: "cuda:0 does not work" in cluster.log.read_text())
    with cluster.client() as client:
        eventually(lambda: cluster.http.get("/readyz").is_success)
        assert assert_serves(client).stats.device == "cpu"
        eventually(lambda: len(client.workers()) == 2)
        assert {worker.device: bool(worker.fault) for worker in client.workers()} == {"cpu": False, "cuda:0": True}


class Scaled(nn.Module):
    """It holds a tensor that is neither a parameter nor a buffer, and a device."""

    def __init__(self):
        super().__init__()
        self.fc, self.scale, self.device = nn.Linear(4, 2), torch.tensor([1.0, 3.0]), torch.device("cpu")

    def forward(self, x):
        print(x.device.type, self.fc.weight.device.type)
        return (self.fc(x) * self.scale).tanh() + torch.ones(2, device=self.device)


def assert_hvp_on(client, device_type, **fields):
    model = Scaled()
    vector = [torch.randn_like(parameter) for parameter in model.parameters()]
    weight = torch.tensor([1.0, 2.0])
    loss = F.cross_entropy(model(BATCH[0]), BATCH[1], weight)
    gradient = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    expected = torch.autograd.grad(gradient, list(model.parameters()), vector)
    result = client.hvp(model, [BATCH, BATCH], vector=tuple(vector), loss=nn.CrossEntropyLoss(weight), **fields)
    torch.testing.assert_close(tuple(result.hvp.values()), expected)
    assert set(client.job(result.id).logs().split()) == {device_type}
    assert result.stats.device.startswith(device_type)


def test_device_routes_a_job_and_everything_moves_there(tmp_path):
    with Cluster(tmp_path) as cluster, cluster.client() as client:
        cluster.start_service()
        cluster.start_worker()
        assert_hvp_on(client, "cpu")
        waiting = client.submit("grad", Sound(), BATCH, loss="cross_entropy", device="cuda")
        assert waiting.status == "queued"
        assert "No live worker has a cuda device" in waiting.record.warnings[0]

        accelerator = cluster.start_worker(device="lazy")
        result = waiting.result(timeout=60)
        assert (result.stats.device, result.warnings) == ("lazy", [])
        assert_hvp_on(client, "lazy")
        assert_hvp_on(client, "lazy", device="cuda")
        assert_hvp_on(client, "cpu", device="cpu")

        accelerator.terminate()
        assert accelerator.wait(30) == 0
        assert_hvp_on(client, "cpu")


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture(scope="class")
    def gpu(self):
        with gradserve.local() as client:
            eventually(lambda: len({worker.device[:3] for worker in client.workers()}) == 2, within=120)
            yield client

    def test_auto_takes_the_gpu_and_cpu_does_not(self, gpu):
        assert_hvp_on(gpu, "cuda")
        assert_hvp_on(gpu, "cpu", device="cpu")

    def test_the_slot_serves_after_a_segfault(self, gpu):
        with pytest.raises(gradserve.Crashed):
            gpu.grad(faults.Segfaults(), BATCH, loss="cross_entropy", device="cuda")
        assert_serves(gpu, device="cuda")

    def test_the_device_memory_limit_holds(self, gpu):
        class Greedy(Sound):
            def act(self):
                torch.ones(2**28, device=self.weight.device)

        with pytest.raises(gradserve.OutOfMemory) as caught:
            gpu.grad(Greedy(), BATCH, loss="cross_entropy", device="cuda", limits={"device_memory_mib": 256})
        assert caught.value.details["memory"] == "device"
        assert_serves(gpu, device="cuda")

    def test_the_slot_serves_after_an_assert_on_the_device(self, gpu):
        class Overreaches(Sound):
            def act(self):
                self.weight[torch.tensor([99], device=self.weight.device)].sum().item()

        with pytest.raises(gradserve.ModelError):
            gpu.grad(Overreaches(), BATCH, loss="cross_entropy", device="cuda")
        assert_serves(gpu, device="cuda")
