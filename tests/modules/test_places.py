"""Models from the places where people define them: a notebook, and packages installed in each way."""

import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

ROOT = Path(__file__).parents[2]
START = """
import sys
sys.path.insert(0, {root!r})
import gradserve, torch
from torch import nn
from tests.modules.oracle import check_sines
client = gradserve.Client({url!r})
"""
NET = """
class Net(nn.Linear):
    def forward(self, x):
        return act(super().forward(x)) * GAIN
"""
NOTEBOOK = {
    "plain cells": [NET, "GAIN = 2\ndef act(x): return x.tanh()", "model = Net(4, 4)"],
    "a redefined function": ["GAIN = 3\ndef act(x): return x.exp()"],
    "an instance of a redefined class": [NET.replace("* GAIN", "- 1"), "model = nn.Sequential(model, Net(4, 4))"],
    "magics around a definition": ["%env A=1\nfolder = %pwd\ndef act(x):\n    return x.sin()\n%pwd"],
    "a timed cell": ["%%time\n%env A=2\n" + NET + "model = Net(4, 4)"],
    "a timed line": ["%time act = lambda x: x.cos()"],
    "a captured cell": ["%%capture\ndef act(x): return x * x"],
    "top-level await": [
        "import asyncio\nawait asyncio.sleep(0)\ndef act(x): return x.atan()\n" + NET,
        "model = Net(4, 4)",
    ],
    "a pasted prompt": [">>> def act(x):\n...     return x.sinh()"],
    "a function found in the module": [
        "def bent(x): return x.erf()\ndef pick(name): return getattr(sys.modules[__name__], name, torch.relu)",
        "def act(x): return pick('bent')(x)",
    ],
    "autoreload": [
        "%load_ext autoreload\n%autoreload 2",
        "%%writefile live.py\nfrom torch import nn\nGAIN, act = 2, abs\n" + NET,
        "import live, os\nmodel = live.Net(4, 4)\ncheck_sines(client, model)",
        "%%writefile live.py\nfrom torch import nn\nGAIN, act = 5, abs\n" + NET.replace("* GAIN", "/ GAIN + 1"),
        "os.utime('live.py', (os.path.getmtime('live.py') + 60,) * 2)",
    ],
}


@pytest.fixture(scope="module")
def run(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
            patch.setenv(name, str(folder))
        manager, kernel = start_new_kernel(kernel_name="python3", cwd=folder)

    def run(cell):
        reply = kernel.execute_interactive(cell, timeout=120, output_hook=lambda message: None)["content"]
        assert reply["status"] == "ok", f"{cell}\n{reply['ename']}: {reply['evalue']}"

    try:
        run(START.format(root=str(ROOT), url=client.url))
        yield run
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("case", NOTEBOOK)
def test_a_notebook(run, case):
    for cell in (*NOTEBOOK["plain cells"], *NOTEBOOK[case], "check_sines(client, model)"):
        run(cell)


def project(folder, name, within=""):
    package = folder / name / within / name
    package.mkdir(parents=True)
    (folder / name / "pyproject.toml").write_text(f'[project]\nname = "{name}"\nversion = "1"\n')
    (package / "__init__.py").write_text("from .net import Net\n")
    (package / "late.py").write_text("def act(x):\n    return x.tanh()\n")
    late = NET.replace("        return", "        from .late import act\n        return")
    (package / "net.py").write_text(f"from torch import nn\nGAIN = {len(name)}\n{late}")
    return str(folder / name)


def test_packages_that_pip_installed(run, tmp_path):
    wanted = [
        "-e",
        project(tmp_path, "by_path", "src"),
        "-e",
        project(tmp_path, "by_finder"),
        project(tmp_path, "copied"),
    ]
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir", "--prefix", tmp_path / "prefix"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *wanted], check=True, capture_output=True)
    (site,) = (tmp_path / "prefix").rglob("site-packages")
    assert list(site.glob("__editable__*by_finder*finder.py"))
    (site / "from_an_index.py").write_text("import torch\nclass Bend(torch.nn.Tanh): pass\n")
    run(f"import site; site.addsitedir({str(site)!r})\nimport by_path, by_finder, copied, from_an_index, pytest")
    run("check_sines(client, nn.Sequential(by_path.Net(4, 4), by_finder.Net(4, 4), copied.Net(4, 4)))")
    run(
        "with pytest.raises(gradserve.JobError, match='needs the module from_an_index'):\n"
        "    check_sines(client, nn.Sequential(nn.Linear(4, 4), from_an_index.Bend()))"
    )
