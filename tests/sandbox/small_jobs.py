"""Runs jobs on a small model that the test also holds."""

import importlib

import torch

from tests.folder_host import FolderHost

SOURCE = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        self.first, self.norm, self.fc = nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, outputs)

    def forward(self, features):
        return self.fc(self.norm(self.first(features)).tanh())


class Pair(Net):
    def forward(self, x, y, steps):
        return super().forward(x * y * steps[:, None])


class Faulty(Net):
    def forward(self, features):
        return self.first(self.first(features))


def quartic(output, target):
    return (output - target).pow(4).mean()


def penalised(model, batch):
    return quartic(model(batch["a"]), batch["b"]) + model.fc.weight.square().sum()
"""


class SmallJobs:
    def __init__(self, folder, factory="Net", **kwargs):
        self.host, self.code = FolderHost(folder), {}
        exec(SOURCE, self.code)
        torch.manual_seed(0)
        self.model = self.code[factory](**kwargs).eval()
        self.source = self.host.add(SOURCE)
        weights = self.host.add_tensors(self.model.state_dict())
        self.spec = {
            "format": "source",
            "source": self.source,
            "factory": factory,
            "kwargs": kwargs,
            "checkpoint": weights,
        }

    def file(self, content):
        if isinstance(content, bytes):
            return self.host.add(content)
        return content if isinstance(content, dict) and "inline" in content else self.host.add_tensors(content)

    def run(self, kind, *batches, **fields):
        job = self.host.job(kind=kind, model=self.spec, data=[self.file(batch) for batch in batches], **fields)
        return importlib.import_module(f"gradserve_worker.sandbox.jobs.{kind}").run(job)
