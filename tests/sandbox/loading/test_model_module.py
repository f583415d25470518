"""Models packed by real scripts, and loaded where their files are not."""

import base64
import importlib.util
import json
import linecache
import re
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.models import Function
from gradserve_common.wire.modules import pack
from gradserve_common.wire.trees import Unsendable
from gradserve_worker.sandbox.loading.code.forgetting import forget_user_code
from gradserve_worker.sandbox.loading.model import load_model
from tests.folder_host import FolderHost

PROJECT = {
    "settings.py": "import threading\nGAIN = 1.0\nUNREAD = threading.Lock()\n",
    "nets/__init__.py": "from .blocks import Block\n",
    "nets/late.py": "def bend(x):\n    return x.tanh()\n",
    "nets/blocks.py": """\
from __future__ import annotations
import dataclasses
import xml.dom.minidom
from torch import nn
import settings

@dataclasses.dataclass
class Shape:
    width: int = 4

class Block(nn.Linear):
\tdef forward(self, x: Undefined) -> Undefined:
\t\tfrom .late import bend
\t\timport nets.late
\t\tassert xml.dom.minidom.parseString("<a/>") and Shape().width == 4
\t\treturn nets.late.bend(bend(super().forward(x))) * settings.GAIN
""",
    "train.py": """\
import torch
from torch import nn
import nets, settings
from gradserve_common.wire.modules import pack

PASSWORD = "stays at home"
calls = 0

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nets.Block(4, 4)

    def forward(self, x):
        global calls
        calls += 1
        return self.block(x) * calls @ MIX

MIX, settings.GAIN = torch.randn(4, 2), 2.5
model, x, loss = Net(), torch.randn(3, 4), lambda output, target: (output - target).square().sum()
packed = pack(model, {"loss": loss})
torch.save([vars(packed), x, torch.autograd.grad(loss(model(x), 1), model.block.weight)[0]], "sent.pt")
""",
}


@pytest.fixture
def host(tmp_path):
    yield FolderHost(tmp_path)
    forget_user_code()


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "nets").mkdir()
    for name, text in PROJECT.items():
        (folder / name).write_text(text)
    subprocess.run([sys.executable, str(folder / "train.py")], cwd=folder, check=True)
    return torch.load(folder / "sent.pt")


def load(host, packed, **fields):
    files = {name: host.add(packed[name]) for name in ("structure", "source")}
    model = {"format": "module", "version": 1, "checkpoint": host.add_tensors(packed["tensors"]), **files}
    return load_model(host.job(kind="grad", loss="sum", data=[{"inline": {}}], model=model, **fields))


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_a_script_and_its_package_give_their_gradient_in_every_job(host, sent):
    packed, x, expected = sent
    for _ in range(2):  # the global that forward changes starts again
        loaded = load(host, packed)
        loss = loaded.function(Function(name="loss"))(loaded.module(x), 1)
        torch.testing.assert_close(torch.autograd.grad(loss, loaded.module.block.weight)[0], expected)
    forget_user_code()
    assert {"nets", "nets.late", "settings"}.isdisjoint(sys.modules)
    assert "train.py" not in linecache.cache


def test_only_definitions_travel_under_their_own_names_and_lines(host, sent):
    packed, x, _ = sent
    assert b"stays at home" not in packed["source"] + packed["structure"]
    assert b"/project" not in packed["source"] + packed["structure"]
    with pytest.raises(RuntimeError) as raised:
        load(host, packed).module(x[:, :3])
    frames = [(f.filename, f.lineno, f.line) for f in traceback.extract_tb(raised.tb) if f.filename in host.code]
    assert frames == [
        ("train.py", 17, "return self.block(x) * calls @ MIX"),
        ("nets/blocks.py", 16, "return nets.late.bend(bend(super().forward(x))) * settings.GAIN"),
    ]


def test_mode_and_dtype(host, sent):
    packed, x, _ = sent
    assert load(host, packed).module.training
    module = load(host, packed, mode="eval", dtype="float64").module
    assert not module.block.training
    assert module(x.double()).dtype == torch.float64


def test_notebook_cells(host, monkeypatch):
    scope = {"__name__": "__main__"}
    cells = [
        "import torch",
        "class Net(torch.nn.Linear):\n    def forward(self, x):\n        return act(super().forward(x))",
        "def act(x): return x",
        "def act(x): return torch.sin(x)",
    ]
    for number, cell in enumerate(cells):
        name = f"<ipython-input-{number}>"
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, [f"{s}\n" for s in cell.split("\n")], name))
        exec(compile(cell, name, "exec"), scope)
    model, x = scope["Net"](4, 2), torch.randn(4)
    torch.testing.assert_close(load(host, vars(pack(model, {}))).module(x), model(x))


def test_a_timed_notebook_cell(host):
    cell = "def loss(x):\n    return x * 3\n"
    scope = {"__name__": "__main__", "_ih": ["", f"get_ipython().run_cell_magic('time', '', {cell!r})\n"]}
    exec(compile(cell, "<timed exec>", "exec"), scope)
    assert load(host, vars(pack(nn.Tanh(), {"loss": scope["loss"]}))).function(Function(name="loss"))(2) == 6


def test_an_edit_is_refused_only_if_it_changes_what_runs(host, tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def kept(x):\n    return x + 1\ndef changed(x):\n    return x * 2\n")
    module = imported(path)
    path.write_text("# new\n\ndef kept(x):\n    return x + 1  # same\ndef changed(x):\n    return x * 3\n")
    loaded = load(host, vars(pack(nn.Tanh(), {"loss": module.kept})))
    assert loaded.function(Function(name="loss"))(1) == 2
    with pytest.raises(Unsendable, match=r"loss cannot be sent: edited\.py has changed since changed"):
        pack(nn.Tanh(), {"loss": module.changed})


def test_a_function_whose_code_was_renamed(host):
    def loss(x):
        return x * 3

    loss.__code__ = loss.__code__.replace(co_name="another_name", co_qualname="another_name")
    assert load(host, vars(pack(nn.Tanh(), {"loss": loss}))).function(Function(name="loss"))(2) == 6


def test_an_edit_of_indentation_alone_is_noticed(tmp_path):
    path, text = tmp_path / "indented.py", "def loss(x):\n    if x > 1:\n        x += 1\n{}x *= 2\n    return x\n"
    path.write_text(text.format(" " * 8))
    module = imported(path)
    path.write_text(text.format(" " * 4))
    with pytest.raises(Unsendable, match="has changed since loss"):
        pack(nn.Tanh(), {"loss": module.loss})


def test_a_library_that_the_worker_lacks_is_named(host, tmp_path, monkeypatch):
    path = tmp_path / "site-packages" / "fancy_layers.py"
    path.parent.mkdir()
    path.write_text("import torch\nclass Fancy(torch.nn.Tanh): pass\n")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fancy_layers", imported(path))
        library = sys.modules["fancy_layers"]
        fancy = library.Fancy
        needed = pack(fancy(), {})
        mentioned = pack(nn.Tanh(), {"by_module": lambda: library.Fancy(), "by_name": lambda: fancy()})
    with pytest.raises(JobFailure, match="needs the module fancy_layers"):
        load(host, vars(needed))
    loaded = load(host, vars(mentioned))  # code that never runs may mention it
    for name in ("by_module", "by_name"):
        with pytest.raises(JobFailure, match="needs the module fancy_layers"):
            loaded.function(Function(name=name))()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"structure": b"junk"}, "structure cannot be read"),
        ({"source": b"import torch"}, "not the source of a packed module"),
        ({"tensors": {"other": torch.ones(1)}}, "needs 'weight'"),
    ],
)
def test_files_that_do_not_belong_together(host, change, message):
    with pytest.raises(JobFailure, match=message) as failure:
        load(host, vars(pack(nn.Linear(2, 2), {})) | change)
    assert failure.value.code == "invalid_model"


def test_an_unknown_function_is_named(host):
    with pytest.raises(JobFailure, match="No function named 'objective'"):
        load(host, vars(pack(nn.Tanh(), {}))).function(Function(name="objective"))


def test_a_file_that_mentions_super_at_its_top_level(host, tmp_path):
    path = tmp_path / "mentions.py"
    path.write_text(
        "import torch\nKINDS = [super]\n"
        "class Net(torch.nn.Linear):\n    def forward(self, x):\n        return super().forward(x).sin()\n"
    )
    model, x = imported(path).Net(2, 2), torch.randn(2)
    torch.testing.assert_close(load(host, vars(pack(model, {}))).module(x), model(x))


def packed_elsewhere(packed, **versions):
    pickled = packed.structure[: packed.structure.rindex(b"\n")]
    return vars(packed) | {"structure": pickled + (f"\n{json.dumps(versions)}".encode() if versions else b"")}


def test_another_version_of_a_library_is_named_with_ours(host, monkeypatch):
    model, both = nn.Linear(2, 2), re.escape(f"torch 2.1.0, and the worker has {torch.__version__}")
    with pytest.warns(UserWarning, match=both):
        loaded = load(host, packed_elsewhere(pack(model, {}), torch="2.1.0"))
    assert torch.equal(loaded.module.weight, model.weight)
    with warnings.catch_warnings(action="error"):
        load(host, packed_elsewhere(pack(model, {}), torch=torch.__version__ + ".post1", Python="3.99.0"))

    with monkeypatch.context() as patch:
        patch.setattr(nn, "Newer", type("Newer", (nn.Tanh,), {"__module__": "torch.nn"}), raising=False)
        packed = pack(nn.Newer(), {})
    with pytest.raises(JobFailure, match=f"Newer.*{both}"):
        load(host, packed_elsewhere(packed, torch="2.1.0"))


def test_the_first_structures_of_version_1_still_load(host):
    stored = json.loads(Path(__file__).with_name("module_version_1.json").read_text())
    weights = {name: torch.tensor(values) for name, values in stored["tensors"].items()}
    files = {"structure": base64.b64decode(stored["structure"]), "source": stored["source"].encode()}
    loaded, x = load(host, files | {"tensors": weights}), torch.randn(3, 2)
    expected = (x @ weights["weight"].T + weights["bias"]).tanh() * 2 + weights[".2"]
    torch.testing.assert_close(loaded.module(x), expected)
    assert loaded.function(Function(name="loss"))(5, 2) == 9
