"""torch's private names stand in one module for each package, and a worker tries each before it takes a job."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from gradserve_worker.sandbox.process.torch_trials import INTERNALS, TRIALS
from tests.devices.fixtures import patched

ROOT = Path(__file__).parents[2]
PACKAGES = "client", "common", "curvature", "layers", "service", "worker"
GATEWAYS = {Path(module.__file__) for module in INTERNALS}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_that_torch_hides():
    class Copies(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    x = torch.ones(1, requires_grad=True)
    owners = torch, torch.utils, torch.autograd, x, x.untyped_storage(), x.sin().grad_fn, Copies, nn.BatchNorm1d(1)
    return {name for owner in (*owners, Copies.apply(x).grad_fn) for name in dir(owner) if is_private(name)}


def private_uses(source, hidden):
    nodes = list(ast.walk(ast.parse(source)))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    own = {node.attr for node in stores if ast.unparse(node.value) == "self"}
    if "(nn.Module):" not in source:  # where a method may override one of torch's
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        match node:
            case ast.Attribute(attr=name) if is_private(name) and name not in own:
                if name in hidden or ast.unparse(node).startswith(("torch.", "nn.", "F.", "Tensor.")):
                    yield name
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]):
                if name in hidden:
                    yield name
            case ast.ImportFrom(module=str(module), names=names) if module.partition(".")[0] == "torch":
                yield from filter(is_private, [*module.split("."), *(alias.name for alias in names)])
            case ast.alias(name=name) if name.startswith("torch."):
                yield from filter(is_private, name.split("."))


def test_no_other_module_uses_a_private_name():
    hidden = names_that_torch_hides()
    sample = "from torch.utils import _pytree\nx._version\ngetattr(node, '_saved_self')\ntorch.nn.modules._Any"
    assert len(list(private_uses(sample, hidden))) == 4
    files = {file for package in PACKAGES for file in (ROOT / package).rglob("*.py")} - GATEWAYS
    uses = {f"{file.relative_to(ROOT)}: {name}" for file in files for name in private_uses(file.read_text(), hidden)}
    assert sorted(uses) == []


def test_every_name_has_a_trial():
    statements = [node for file in GATEWAYS for node in ast.parse(file.read_text()).body]
    names = {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.target.id for node in statements if isinstance(node, ast.AnnAssign)}
    names |= {node.targets[0].id for node in statements if isinstance(node, ast.Assign)}
    # The slow way, or a refusal of the one object that needs it.
    with_a_fallback = {"saved_by", "onednn_linear", "uncompiled"}
    assert {name for name in names if not is_private(name)} == TRIALS.keys() | with_a_fallback


def test_every_trial_holds_on_this_torch_and_fails_for_a_name_that_does_nothing():
    """In a process of its own, since the trials change `autograd.Function`."""
    code = """
from unittest import mock
from gradserve_worker.sandbox.process.torch_trials import INTERNALS, TRIALS, changed_internals
assert changed_internals() == [], changed_internals()
for module in INTERNALS:
    for name in vars(module).keys() & TRIALS.keys():
        with mock.patch.object(module, name, None):
            assert name in changed_internals(), name
"""
    subprocess.run([sys.executable, "-c", code], check=True)


ON_A_CHANGED_TORCH = """
import sys
if "gradserve_worker.sandbox" in sys.orig_argv:
    import torch
    {}
"""


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("torch._C._will_engine_execute_node = lambda node: False", "will_run"),
        ("del torch._C._current_autograd_node", "_current_autograd_node"),
    ],
)
def test_a_worker_refuses_a_torch_that_has_changed_one(cluster, tmp_path, change, named):
    environment = cluster.environment(device="cpu") | patched(tmp_path / "patch", ON_A_CHANGED_TORCH.format(change))
    worker = subprocess.run(
        [sys.executable, "-m", "gradserve", "worker"], env=environment, capture_output=True, text=True
    )
    assert worker.returncode == 78
    assert f"This is torch {torch.__version__}" in worker.stderr
    assert named in worker.stderr
