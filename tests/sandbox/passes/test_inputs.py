"""Whole numbers in inline JSON, which does not tell 1 from 1.0."""

import pytest
import torch

from gradserve_curvature import DataError
from gradserve_worker.sandbox.jobs import forward, grad, influence
from tests.folder_host import FolderHost

SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.fc, self.norm, self.calls = nn.Embedding(4, 3), nn.Linear(3, 3), nn.BatchNorm1d(3), 0

    def forward(self, x):
        self.calls += 1
        return self.calls * self.norm(BODY)
"""
ROWS = [[0, 1, 2], [2, 2, 1], [1, 0, 0]]
BODIES = {
    "self.fc(x)": torch.float32,
    "x @ self.fc.weight": torch.float32,
    "torch.cdist(x, self.fc.weight)": torch.float32,
    "self.table(torch.arange(3)) + self.fc(x)": torch.float32,
    "self.fc(torch.zeros_like(x).copy_(x / 4))": torch.float32,
    "self.table(x).sum(1)": torch.int64,
    "self.table.weight[x].sum(1)": torch.int64,
    "self.fc(F.one_hot(x, 3).float().mean(1))": torch.int64,
}


def job_for(folder, body, **fields):
    host, source, code = FolderHost(folder), SOURCE.replace("BODY", body), {}
    exec(source, code)
    model = code["Net"]()
    weights = host.add_tensors(model.state_dict())
    spec = {"format": "source", "source": host.add(source), "factory": "Net", "checkpoint": weights}
    return model, host.job(model=spec, **fields)


@pytest.mark.parametrize(("body", "dtype"), BODIES.items())
def test_the_model_gets_what_it_computes_in_and_keeps_no_trace(tmp_path, body, dtype):
    model, job = job_for(tmp_path, body, kind="forward", mode="train", data=[{"inline": {"input": ROWS}}])
    tensors = forward.run(job).tensors
    torch.testing.assert_close(tensors["output"], model(torch.tensor(ROWS, dtype=dtype)))
    torch.testing.assert_close(tensors["buffers"], dict(model.named_buffers()))


def test_a_wrong_label_is_not_blamed_on_the_integers(tmp_path):
    data = [{"inline": {"input": ROWS, "target": [0, 1, 7]}}]
    _, job = job_for(tmp_path, "self.table(x).sum(1)", kind="grad", loss="cross_entropy", data=data)
    with pytest.raises(DataError, match="7"):
        grad.run(job)


def test_only_the_query_has_them(tmp_path):
    def scores(folder, query):
        folder.mkdir()
        torch.manual_seed(0)
        batch = {"input": [[0.5, 1, 2], [2, 0, 1], [1, 3, 0]], "target": [0, 1, 2]}
        fields = {"data": [{"inline": batch}], "query": {"inline": batch | {"input": query}}, "params": ["fc.*"]}
        body = "self.fc(x) / self.calls"
        _, job = job_for(folder, body, kind="influence", loss="cross_entropy", matrix="ggn", damping=1, **fields)
        return influence.run(job).tensors["scores"]

    as_floats = torch.tensor(ROWS).double().tolist()
    torch.testing.assert_close(scores(tmp_path / "whole", ROWS), scores(tmp_path / "floats", as_floats))
