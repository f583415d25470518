"""A Lightning checkpoint builds its own model."""

import argparse
import importlib.util
import sys

import lightning
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradserve_common.protocol.errors import JobFailure, JobWarning
from gradserve_worker.sandbox.loading.model import load_model
from tests.folder_host import FolderHost

SOURCE = """
import lightning
from torch import nn


class Net(lightning.LightningModule):
    def __init__(self, width, scale=1.0, end=None, **rest):
        super().__init__()
        self.save_hyperparameters()
        self.fc, self.scale, self.shift = nn.Linear(2, width), scale, rest.get("shift", 0)

    def forward(self, x):
        return self.scale * self.fc(x) + self.shift


class FromSettings(lightning.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters(settings)
        self.fc = nn.Linear(2, settings.width)

    def forward(self, x):
        return self.fc(x)


def needs_an_end(width, end):
    return Net(width)
"""
X = torch.ones(1, 2)


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    (tmp_path / "saved_nets.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("saved_nets", tmp_path / "saved_nets.py")
    monkeypatch.setitem(sys.modules, "saved_nets", code := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(code)
    host = FolderHost(tmp_path)

    def load(build, factory, **kwargs):
        trainer = lightning.Trainer(logger=False, accelerator="cpu", default_root_dir=tmp_path)
        trainer.strategy.connect(saved := build(code))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        files = {"source": host.add(SOURCE), "checkpoint": host.add((tmp_path / "last.ckpt").read_bytes())}
        model = {"format": "source", "factory": factory, "kwargs": kwargs, **files}
        return saved, load_model(host.job(kind="forward", model=model, data=[{"inline": [[1.0]]}])).module

    return load


def test_they_fill_what_the_request_leaves_out(loaded):
    saved, built = loaded(lambda code: code.Net(3, scale=2.0, shift=5), "Net")
    assert_close(built(X), saved(X))
    saved, built = loaded(lambda code: code.Net(3, scale=2.0), "Net", scale=4.0)
    assert_close(built(X), 2 * saved(X))
    saved, built = loaded(lambda code: code.FromSettings(argparse.Namespace(width=4)), "FromSettings")
    assert_close(built(X), saved(X))


@pytest.mark.filterwarnings("ignore:Attribute 'end'")
def test_an_object_among_them_is_named(loaded):
    with pytest.warns(JobWarning, match=r"hold a .*Tanh as 'end'.*has its default"):
        loaded(lambda code: code.Net(3, end=nn.Tanh()), "Net")
    with pytest.raises(JobFailure, match=r"hold a .*Tanh as 'end'"):
        loaded(lambda code: code.Net(3, end=nn.Tanh()), "needs_an_end")
