"""What an error of `resume` or `devices` tells the user to do, works."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import gradserve
from tests.cluster import Cluster, eventually
from tests.curvature import attribution_oracle
from tests.curvature.oracle import flat, randn

LOSS = {"loss": "cross_entropy"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("hints")) as cluster:
        cluster.start_service()
        cluster.start_worker(cpu_slots=2)
        eventually(lambda: cluster.redis.zcard("gs:alive:cpu") == 2, within=90)
        with cluster.client() as client:
            yield client


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]).double()

    def forward(self, x):
        output = torch.zeros_like(x)
        for expert, chosen in zip(self.experts, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            if chosen.any():
                output[chosen] = expert(x[chosen])
        return output


def test_a_loader_that_shuffles_is_resumed_from_a_list(client):
    torch.manual_seed(0)
    model, x, y = nn.Linear(3, 3).double(), randn(8, 3), torch.randint(3, (8,))
    loader = DataLoader(TensorDataset(x, y), batch_size=3, shuffle=True)
    batches = list(loader)
    with pytest.raises(gradserve.NotConverged) as stopped:
        client.eigen(model, batches, max_products=2, **LOSS)
    with pytest.raises(gradserve.InvalidData, match=r"shuffles.*list\(loader\)"):
        client.eigen(model, loader, resume=stopped.value.job_id, **LOSS)
    found = client.eigen(model, batches, resume=stopped.value.job_id, **LOSS)
    top = torch.linalg.eigvalsh(attribution_oracle.ggn(model, x, y))[-1]  # a linear model's GGN is its Hessian
    assert float(found.eigenvalues[0]) == pytest.approx(float(top), rel=1e-4)


def test_devices_name_the_batch_to_send_first(client):
    torch.manual_seed(0)
    model, x, y = Experts(), randn(8, 3), torch.randint(3, (8,))
    data, fields = [(x.abs(), y), (x, y)], LOSS | {"matrix": "ggn", "devices": 2}
    with pytest.raises(gradserve.InvalidModel, match="send that batch first") as caught:
        client.diagonal(model, data, **fields)
    assert (caught.value.details["batch"], "Among all the batches, it is 1" in caught.value.message) == (1, True)
    expected = attribution_oracle.ggn(model, torch.cat([x.abs(), x]), y.repeat(2), F.cross_entropy).diagonal()
    assert_close(flat(client.diagonal(model, data[::-1], **fields).diagonal.values()), expected)
