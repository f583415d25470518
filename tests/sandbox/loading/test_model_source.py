"""Models built from a source file or an archive."""

import io
import sys
import zipfile

import pytest
import torch

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.models import Function
from gradserve_worker.sandbox.loading.code import archives
from gradserve_worker.sandbox.loading.code.forgetting import forget_user_code
from gradserve_worker.sandbox.loading.model import load_model
from tests.folder_host import FolderHost

NET = """\
import torch
from torch import nn

SHIFT = torch.ones(2)  # décalage
built = []

class Net(nn.Module):
    def __init__(self, width, gain=1.0):
        super().__init__()
        self.fc, self.again = nn.Linear(width, 2), nn.Linear(width, 2)
        self.again.weight = self.fc.weight
        self.held, self.device = ([torch.eye(2) * gain],), "cuda"
        built.append(1)

    def forward(self, x):
        return self.fc(x) @ self.held[0][0] + SHIFT + torch.zeros(2, device=self.device)

def count(output, target):
    return len(built)

if __name__ == "__main__":
    raise SystemExit("the training loop")
"""


@pytest.fixture
def host(tmp_path):
    yield FolderHost(tmp_path)
    forget_user_code()


def load(host, content, factory="Net", args=(3,), name=None, **fields):
    source = host.add(content) | {"name": name}
    model = {"format": "source", "source": source, "factory": factory, "args": args, "kwargs": fields.pop("kwargs", {})}
    return load_model(host.job(kind="grad", loss="sum", data=[{"inline": {}}], model=model, **fields))


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        NET,
        NET.encode("utf-8-sig"),
        NET.replace("\n", "\r\n").encode("utf-16"),
        f"# coding: latin-1\n{NET}".encode("latin-1"),
        zipped({"net.py": NET}),
        zipped({"net.py": NET.replace("\n", "\r\n").encode("utf-16"), "old.py": b"# caf\xe9"}),
    ],
    ids=["plain", "bom", "utf-16", "cookie", "zip", "utf-16 in a zip"],
)
def test_a_file_builds_its_model(host, content):
    module, x = load(host, content, kwargs={"gain": 2.0}, dtype="float64").module, torch.randn(5, 3).double()
    torch.testing.assert_close(module(x), (x @ module.fc.weight.T + module.fc.bias) * 2 + 1)
    assert not module.training


def test_everything_moves_and_ties_hold_on_another_device(host, accelerator):
    module = load(host, NET, on=accelerator).module
    assert module.fc.weight is module.again.weight
    assert module(torch.ones(1, 3, device=accelerator)).device.type == accelerator


def test_code_runs_once_in_a_job_and_again_in_the_next(host):
    for _ in range(2):
        loaded = load(host, NET, name="C:\\work\\net.py", mode="train")
        assert loaded.function(Function(name="count", source=host.add(NET)))(None, None) == 1
    assert loaded.module.training
    assert {name: file.text for name, file in host.code.items()} == {"net.py": NET}


def test_a_loss_from_another_file_follows_the_dtype(host):
    source = host.add("import torch\nW = torch.ones(2)\ndef loss(output, target): return W")
    assert load(host, NET, dtype="float64").function(Function(name="loss", source=source))(0, 0).dtype == torch.float64
    assert set(host.code) == {"model.py", "loss.py"}


@pytest.mark.parametrize("marker", ["", "*,"])
def test_a_default_argument_follows_the_dtype(host, marker):
    source = host.add(f"import torch\ndef loss(output, target, {marker} weight=torch.ones(2)): return weight")
    assert load(host, NET, dtype="float64").function(Function(name="loss", source=source))(0, 0).dtype == torch.float64


@pytest.mark.parametrize("top", ["", "repo-main/", "repo-main/src/"])
def test_an_archive_is_imported_and_then_forgotten(host, top):
    build = "from .net import Net\ndef build(width):\n    import extra\n    return Net(width, extra.GAIN)\n"
    files = {"zoo/__init__.py": "", "zoo/net.py": NET, "zoo/make.py": build, "extra.py": "GAIN = 3.0"}
    before = list(sys.path), list(sys.meta_path)
    module = load(host, zipped({top + name: text for name, text in files.items()}), "zoo.make:build").module
    assert torch.equal(module.held[0][0], torch.eye(2) * 3)
    assert host.code[type(module).forward.__code__.co_filename].text == NET
    forget_user_code()
    assert {"zoo", "zoo.net", "extra"}.isdisjoint(sys.modules)
    assert (sys.path, sys.meta_path) == before
    assert not list(host.scratch.iterdir())


@pytest.mark.parametrize(
    ("content", "factory", "message"),
    [
        (NET, "Nett", "model.py does not define Nett. It defines Net, count"),
        (NET, "SHIFT", "SHIFT is a Tensor object"),
        (NET, "count", "missing a required argument: 'target'"),
        ("def Net(width): return width", "Net", "returned a int"),
        ("from torch.nn import LazyLinear as Net", "Net", "weight has no values"),
        ("x = 1\ndef Net(:", "Net", "syntax error on line 2"),
        ("import not_installed_anywhere", "Net", "needs the module not_installed_anywhere"),
        ("<!DOCTYPE html>", "Net", "HTML page"),
        (b"\x80\x02\x00", "Net", "not Python source"),
        (zipped({"net.py": NET})[:-30], "Net", "archive cannot be read"),
        (zipped({"../net.py": NET}), "Net", "cannot lie within it: ../net.py"),
        (zipped({"/net.py": NET}), "Net", "cannot lie within it"),
        (zipped({"a.py": NET, "b.py": NET}), "Net", "Several modules of the archive define Net: a, b"),
        (zipped({"net.py": NET}), "zoo.net:Net", "no module zoo.net. It holds net.py"),
        (zipped({"json.py": NET}), "json:Net", "not the archive's"),
        (zipped({"archive/data.pkl": ""}), "Net", "saved by torch"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_mistakes_are_named(host, content, factory, message):
    with pytest.raises(JobFailure, match=message) as failure:
        load(host, content, factory)
    assert failure.value.code == "invalid_model"


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_FILES"])
def test_archives_have_limits(host, monkeypatch, limit):
    monkeypatch.setattr(archives, limit, 1)
    with pytest.raises(JobFailure, match="the limit is"):
        load(host, zipped({"net.py": NET, "other.py": ""}))


def test_the_users_own_exception_passes_through(host):
    with pytest.raises(TypeError, match="mine"):
        load(host, "def Net(width): raise TypeError('mine')")
