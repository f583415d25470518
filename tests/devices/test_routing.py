"""A job goes to the device that it asks for, and all of its model goes with it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradserve
from tests.cluster import Cluster, eventually
from tests.devices.fixtures import needs_cuda
from tests.worker.faults import BATCH, Sound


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
    assert result.stats.device == ("cpu" if device_type == "cpu" else "cuda:0")


@pytest.mark.standin
def test_device_routes_a_job_and_everything_moves_there(tmp_path, standin_gpu):
    with Cluster(tmp_path) as cluster, cluster.client() as client:
        cluster.start_service()
        cluster.start_worker()
        assert_hvp_on(client, "cpu")
        waiting = client.submit("grad", Sound(), BATCH, loss="cross_entropy", device="cuda")
        assert waiting.status == "queued"
        assert "No live worker has a cuda device" in waiting.record.warnings[0]

        accelerator = cluster.start_worker(standin_gpu, device="cuda")
        result = waiting.result(timeout=60)
        assert (result.stats.device, result.warnings) == ("cuda:0", [])
        assert_hvp_on(client, "standin")
        assert_hvp_on(client, "standin", device="cuda")
        assert_hvp_on(client, "cpu", device="cpu")

        accelerator.terminate()
        assert accelerator.wait(30) == 0
        assert_hvp_on(client, "cpu")


@pytest.mark.gpu
@needs_cuda
def test_auto_takes_the_gpu_and_cpu_does_not():
    with gradserve.local() as client:
        eventually(lambda: {"cpu", "cuda:0"} <= {worker.device for worker in client.workers()}, within=120)
        assert_hvp_on(client, "cuda")
        assert_hvp_on(client, "cpu", device="cpu")
