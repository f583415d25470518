"""Models that lie in files and folders, through the SDK, the command line and plain HTTP."""

import json
import os
import subprocess
import sys
import zipfile
from io import BytesIO

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from typer import BadParameter

import gradserve
from gradserve import Layers, Pickled, Pretrained, RequestError, Source
from gradserve._request.model_files import code_file
from gradserve.cli.models import named_code, named_model
from tests.worker.processes import processes_ended_by

NET = """\
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
"""
LAYERS = [{"type": "Linear", "args": [3, 4]}, {"type": "Tanh"}, {"type": "Linear", "args": [4, 2]}]
X, IDS = torch.linspace(-1, 1, 12).view(4, 3), torch.arange(12).view(2, 6)


@pytest.fixture
def gradient(tmp_path, monkeypatch):
    """That of one model, which lies in the working folder in every form."""
    monkeypatch.chdir(tmp_path)
    for name, text in {"__init__.py": "", "parts.py": NET, "small.py": "from .parts import Net as Small"}.items():
        (tmp_path / "nets").mkdir(exist_ok=True)
        (tmp_path / "nets" / name).write_text(text)
    (tmp_path / "layers.json").write_text(json.dumps(LAYERS, indent=1), encoding="utf-16", newline="\r\n")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__main__", script := type(sys)("__main__"))
        exec(NET, vars(script))
        net = script.Net()
        torch.save(net, "own.pt")
    torch.save(nn.Sequential(*net), "plain.pt")
    (tmp_path / "shards").mkdir()
    for name, value in net.state_dict().items():
        safetensors.torch.save_file({name: value}, f"shards/{name}.safetensors")
    index = {"weight_map": {name: f"shards/{name}.safetensors" for name in net.state_dict()}}
    (tmp_path / "net.index.json").write_text(json.dumps(index))
    safetensors.torch.save_file({"input": X}, "batch")
    return gradient_of(net, net(X).sum())


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt")
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(folder, max_shard_size="2KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    torch.save({"step": 3}, folder / "training_args.bin")
    return folder, model, gradient_of(model, model(IDS, labels=IDS).loss)


def gradient_of(model, loss):
    parameters = dict(model.named_parameters())
    return dict(zip(parameters, torch.autograd.grad(loss, [*parameters.values()]), strict=True))


@pytest.mark.parametrize(
    "model",
    [
        Layers(LAYERS, checkpoint="shards"),
        Layers("layers.json", checkpoint="net.index.json"),
        "plain.pt",
        Pickled("own.pt", source="nets"),
        Source("nets", "nets.small:Small", checkpoint="shards"),
    ],
)
def test_each_form_gives_the_same_gradient(client, gradient, model):
    torch.testing.assert_close(dict(client.grad(model, X, loss="sum").grad), gradient)


def test_a_pickle_and_its_source_as_parts_of_a_form(http, gradient, tmp_path):
    model = {"format": "pickle", "checkpoint": {"part": "model"}, "source": {"part": "code"}}
    job = {"kind": "grad", "loss": "sum", "data": [{"inline": {"input": X.tolist()}}], "model": model}
    files = {"model": (tmp_path / "own.pt").read_bytes(), "code": NET.encode()}
    record = http.post("/v1/jobs", data={"job": json.dumps(job)}, files=files, headers={"Prefer": "wait=60"}).json()
    result = safetensors.torch.load(http.get(f"/v1/jobs/{record['id']}/result").content)
    torch.testing.assert_close(result, {f"grad/{name}": value for name, value in gradient.items()})


def test_the_command_line_takes_a_saved_folder_as_it_is(client, gpt, tmp_path):
    folder, _, expected = gpt
    torch.save({"input_ids": IDS, "labels": IDS}, tmp_path / "batch.pt")
    options = ["--model", folder, "--data", "batch.pt", "--loss", "model", "--out", "out", "--url", client.url]
    subprocess.run([sys.executable, "-m", "gradserve", "run", "grad", *options], cwd=tmp_path, check=True)
    result = safetensors.torch.load_file(tmp_path / "out")
    torch.testing.assert_close(result, {f"grad/{name}": value for name, value in expected.items()})


def test_transformers_leaves_its_sandbox_warm(client, gpt, tmp_path):
    _, model, expected = gpt
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    batch = {"input_ids": IDS, "labels": IDS}
    for saved in (tmp_path, gpt[0], Pretrained(tmp_path / "config.json", checkpoint=model.state_dict())):
        torch.testing.assert_close(dict(client.grad(saved, batch, loss="model").grad), expected)
    assert processes_ended_by(client, lambda: client.grad(tmp_path, batch, loss="model")) == 0


def test_a_folder_is_zipped_reproducibly_and_without_what_is_not_code(gradient, tmp_path):
    before = code_file("nets")
    for name in (".env", "weights.pt", ".git/hook.py", "env/pyvenv.cfg", "env/lib/site.py", "__pycache__/parts.pyc"):
        (tmp_path / "nets" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "nets" / name).write_text("")
    os.utime("nets/parts.py", (1e9, 1e9))
    assert code_file("./nets/").digest == before.digest
    names = zipfile.ZipFile(BytesIO(b"".join(before.pieces()))).namelist()
    assert names == ["nets/__init__.py", "nets/parts.py", "nets/small.py"]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("distilbert/distilgpt2", "snapshot_download"),
        ("nets/parts.py", "say what builds it"),
        ("nets", "has no config.json"),
        ("shards/0.bias.safetensors", "weights alone"),
        ("net.index.json", "not a list of layers"),
        (Layers("plain.pt"), "is not JSON"),
        (Layers(LAYERS, checkpoint="nets"), "has no weights"),
        (Layers(LAYERS, checkpoint="net.index.json"), "lacks 1, such as shards/2.bias"),
        (Layers(LAYERS, checkpoint="nets/far.index.json"), "outside its folder"),
        (Source("shards", "Net"), "has no .py file"),
    ],
)
def test_a_path_that_is_no_model_is_refused(client, gradient, tmp_path, model, words):
    (tmp_path / "shards/2.bias.safetensors").unlink()
    if "far" in str(model):
        (tmp_path / "nets/far.index.json").write_text('{"weight_map": {"0.bias": "../plain.pt"}}')
    with pytest.raises(RequestError, match=words):
        client.grad(model, X, loss="sum")


def test_what_the_model_option_stands_for(gradient):
    assert named_model("net.py:Net", kwargs={"width": 3}) == Source("net.py", "Net", kwargs={"width": 3})
    assert named_model("pkg.zip:nets.small:Net") == Source("pkg.zip", "nets.small:Net")
    assert named_model("nets:nets.small:Small") == Source("nets", "nets.small:Small")
    assert named_code("--loss", r"C:\code\net.py:loss") == Source(r"C:\code\net.py", "loss")
    assert named_model("own.pt", source="nets", kwargs=None) == gradserve.Pickled("own.pt", source="nets")
    assert named_model("layers.json", checkpoint=["shards"]) == Layers("layers.json", checkpoint=["shards"])
    with pytest.raises(BadParameter, match="does not apply to a pickled model"):
        named_model("own.pt", checkpoint=["shards"])
    with pytest.raises(BadParameter, match="needs --model"):
        named_model(None, source="nets")
