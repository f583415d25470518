"""Which slots a worker has, on machines that a mock of NVIDIA's driver describes."""

import json
import os
import subprocess
import sys

import pytest
import torch

from gradserve_common.settings import Settings
from gradserve_worker.supervisor.machine.devices import plan_devices
from tests.cluster import eventually
from tests.devices.fixtures import needs_cuda
from tests.worker.faults import assert_serves

PLAN = """
import json, pathlib, sys
from gradserve_common.settings import load_settings
from gradserve_worker.supervisor import worker
from gradserve_worker.supervisor.machine.environment import zygote_environment
devices = worker.plan_devices(load_settings())
assert "torch" not in sys.modules
print(json.dumps([
    [d.label, zygote_environment(d, pathlib.Path())["CUDA_VISIBLE_DEVICES"], d.gpu and d.gpu.memory_mib]
    for d in devices
]))
"""
FIRST, SECOND, CPU = ["GPU-aaaa1111", 16384], ["GPU-bbbb2222", 32768], ["cpu", "", None]
SMALL_PART, LARGE_PART = ["MIG-cccc3333", 10240], ["MIG-dddd4444", 20480]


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
        ({"MOCK_NVML": "lost"}, [["cuda:0", *FIRST], CPU]),
        ({"MOCK_NVML": "lost", "CUDA_VISIBLE_DEVICES": "0"}, [["cuda:0", *FIRST], CPU]),
        ({"MOCK_NVML": "lost", "CUDA_VISIBLE_DEVICES": "1,0"}, [["cuda:1", *FIRST], CPU]),
        ({"MOCK_NVML": "lost", "CUDA_VISIBLE_DEVICES": "GPU-bbbb,GPU-aaaa"}, [["cuda:1", *FIRST], CPU]),
        ({"MOCK_NVML": "mig"}, [["cuda:0", *FIRST], ["cuda:1", *SMALL_PART], ["cuda:2", *LARGE_PART], CPU]),
        ({"MOCK_NVML": "mig", "CUDA_VISIBLE_DEVICES": "MIG-dddd4444"}, [["cuda:0", *LARGE_PART], CPU]),
    ],
)
def test_each_visible_gpu_gets_a_slot_that_sees_it_alone(mock_driver, variables, slots):
    assert json.loads(plan(mock_driver | variables).stdout.splitlines()[-1]) == slots


def test_asking_for_a_gpu_that_is_not_there_says_so(mock_driver):
    assert "sees 2 GPUs" in plan(mock_driver | {"GRADSERVE_DEVICE": "cuda:2"}).stderr


def test_a_lost_gpu_is_named(mock_driver):
    lost = mock_driver | {"MOCK_NVML": "lost"}
    assert "cannot describe cuda:1: GPU is lost" in plan(lost | {"GRADSERVE_DEVICE": "cuda:1"}).stderr
    assert "cannot describe cuda:1: GPU is lost" in plan(lost).stdout


@pytest.mark.gpu
@needs_cuda
def test_a_real_gpu_is_described_as_cuda_sees_it():
    slot, seen = plan_devices(Settings(device="cuda"))[0], torch.cuda.get_device_properties(0)
    assert (slot.name, slot.gpu.uuid[4:]) == (seen.name, str(seen.uuid))
    assert slot.device_memory_mib == pytest.approx(seen.total_memory / 2**20, rel=0.05)


def test_cpu_slots_share_out_the_cores_and_the_memory():
    (whole,) = plan_devices(Settings(device="cpu"))
    halves = plan_devices(Settings(device="cpu", cpu_slots=2))
    assert [half.threads for half in halves] == [max(1, whole.threads // 2)] * 2
    assert [half.memory_mib for half in halves] == [whole.memory_mib // 2] * 2


def test_a_gpu_on_which_cuda_cannot_start_is_not_offered(cluster, mock_driver):
    cluster.start_service()
    cluster.start_worker(mock_driver | {"CUDA_VISIBLE_DEVICES": "0"}, device="auto")
    eventually(lambda: "cuda:0 does not work" in cluster.log.read_text())
    with cluster.client() as client:
        eventually(lambda: cluster.http.get("/readyz").is_success)
        assert assert_serves(client).stats.device == "cpu"
        eventually(lambda: len(client.workers()) == 2)
        assert {worker.device: bool(worker.fault) for worker in client.workers()} == {"cpu": False, "cuda:0": True}
