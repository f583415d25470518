"""What someone writes before reading the manual either works, or is told what to write."""

from io import BytesIO
from zipfile import ZipFile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from gradserve import RequestError, Source
from gradserve._request.code import code_and_name

X, Y = torch.linspace(-1, 1, 12).view(4, 3), torch.ones(4, 2)
PACKAGE = {
    "../script.py": "import torch\nfrom helper import build",
    "../helper.py": "def build():\n    import script\n    from zoo import deep\n    return deep.build()",
    "../private.py": "",
    "__init__.py": "",
    "parts.py": "from torch import nn\ndef linear(): return nn.Linear(3, 2)\ndef gap(a, b): return (a - b).square()",
    "small.py": "from .parts import linear\ndef build(): return linear()",
    "deep/__init__.py": "from ..parts import linear as build",
    "deep/large.py": "import zoo.parts\nbuild = zoo.parts.linear",
    "losses.py": "from zoo.parts import gap\ndef mse(output, target): return gap(output, target).mean()",
}


@pytest.fixture
def _package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "zoo" / "deep").mkdir(parents=True)
    for name, text in PACKAGE.items():
        (tmp_path / "zoo" / name).write_text(text)


@pytest.mark.usefixtures("_package")
@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("script.py", "build"),
        ("zoo/small.py", "build"),
        ("zoo/deep/large.py", "build"),
        ("zoo.small", "build"),
        ("zoo.deep", "build"),
        ("zoo.parts", "linear"),
        ("zoo", "small:build"),
        ("zoo", "zoo.small:build"),
    ],
)
def test_each_way_to_name_code_in_several_files(client, path, name):
    model = nn.Linear(3, 2)
    F.mse_loss(model(X), Y).backward()
    sent = Source(path, name, checkpoint=model.state_dict())
    assert_close(client.grad(sent, (X, Y), loss=Source("zoo/losses.py", "mse")).grad["weight"], model.weight.grad)


@pytest.mark.usefixtures("_package")
def test_a_script_takes_only_the_files_that_it_imports():
    def sent(path):
        code, name = code_and_name(Source(path, "build"))
        return b"".join(code.pieces()), name

    assert sent("zoo/parts.py") == (PACKAGE["parts.py"].encode(), "build")
    content, name = sent("script.py")
    assert name == "script:build"
    assert ZipFile(BytesIO(content)).namelist() == [
        "helper.py",
        "script.py",
        *(f"zoo/{it}.py" for it in ("__init__", "deep/__init__", "parts")),
    ]


@pytest.mark.usefixtures("_package")
@pytest.mark.parametrize("path", ["zoo/absent.py", "zoo.absent", "x" * 300])
def test_code_that_is_not_there_is_named_as_it_was_given(path):
    with pytest.raises(RequestError, match=f"Cannot read {path}"):
        code_and_name(Source(path, "build"))


def test_params_may_be_the_parameters_themselves(client):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    model.add_module("head[0]", head := nn.Linear(3, 2))
    F.mse_loss(model(X), Y).backward()
    for params, expected in [
        (head.parameters(), {"head[0].weight": head.weight.grad, "head[0].bias": head.bias.grad}),
        (head.weight, {"head[0].weight": head.weight.grad}),
        (["0.b*", head.bias], {"0.bias": model[0].bias.grad, "head[0].bias": head.bias.grad}),
    ]:
        assert_close(client.grad(model, (X, Y), loss="mse", params=params).grad, expected)
    assert client.grad(model, [(X, Y)] * 3, loss="mse", params=head.parameters(), spread=2).parameters == [
        "head[0].weight",
        "head[0].bias",
    ]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"model": nn.Linear}, "the class Linear. Build the model first"),
        ({"model": {"weight": X}}, "If it is a state dict"),
        ({"model": torch.tanh}, "forward of an nn.Module"),
        ({"model": [(X, Y)]}, "The model comes first"),
        ({"loss": X.sum()}, "already been computed"),
        ({"params": [X]}, r"params\[0\]: this tensor of shape \(4, 3\) is not a parameter"),
    ],
)
def test_a_mistaken_argument_is_told_its_cure(client, mistake, words):
    with pytest.raises(RequestError, match=words):
        client.grad(**{"model": nn.Linear(3, 2), "data": (X, Y), "loss": "mse"} | mistake)
