"""Fixtures that repeat a test on the stand-in device, marked `standin`, and on a real GPU, marked `gpu`."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import gradserve
from gradserve_curvature._rules import table
from tests.cluster import Cluster
from tests.devices import standin
from tests.devices.placing import NewTensorsOn

GPU = os.environ.get("TEST_GPU", "cuda")  # a rehearsal of the GPU check says `cpu`
ON_A_GPU = pytest.param(GPU, marks=pytest.mark.gpu, id="gpu")
ACCELERATORS = [pytest.param("standin", marks=pytest.mark.standin), ON_A_GPU]
needs_cuda = pytest.mark.skipif(GPU != "cuda", reason="it needs CUDA itself")

# The supervisor finds a GPU through the mock driver, and its zygote takes the stand-in for that GPU.
USE_THE_STANDIN = """
import sys
if "gradserve_worker.sandbox" in sys.orig_argv and sys.orig_argv[-1] == "cuda":
    import torch
    from gradserve_worker.sandbox import device
    from tests.devices import standin
    standin.start()
    device.select = lambda name: torch.device("standin", 0)
"""


def started(name):
    if name == "standin":
        standin.start()
    return name


@pytest.fixture(autouse=True)
def standin_comes_first(request):
    """Autograd counts devices at its first backward pass, which may be the oracle's, on the CPU."""
    if request.node.get_closest_marker("standin"):
        standin.start()


@pytest.fixture(params=ACCELERATORS)
def accelerator(request):
    """For a test that moves things there itself."""
    return started(request.param)


@pytest.fixture(params=["cpu", *ACCELERATORS])
def device(request, monkeypatch):
    """Where the test's new tensors go. Every rule is on there, whether or not it is fast."""
    if request.param == "cpu":
        yield "cpu"
        return
    if request.node.get_closest_marker("cpu_only"):
        pytest.skip(request.node.get_closest_marker("cpu_only").args[0])
    monkeypatch.setattr(table, "FOR_SPEED", dict.fromkeys(table.FOR_SPEED, (request.param,)))
    # With TF32, the oracles' convolutions would keep three digits.
    with NewTensorsOn(started(request.param)), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture(scope="session")
def mock_driver(tmp_path_factory):
    """The variables under which a worker finds the GPUs of mock_nvml.c."""
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).with_name("mock_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def patched(folder, code):
    """The variables under which each Python runs `code` as it starts."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="session")
def standin_gpu(mock_driver, tmp_path_factory):
    """The variables under which a worker has one GPU, which is the stand-in."""
    standin.build()
    root = Path(__file__).parents[2]
    code = USE_THE_STANDIN.replace("    from tests", f"    sys.path.append({str(root)!r})\n    from tests")
    return mock_driver | patched(tmp_path_factory.mktemp("standin"), code) | {"CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture(scope="session")
def clients(request, tmp_path_factory):
    """A function that gives the client of a service whose one slot has that device."""
    running = {}
    with ExitStack() as stack:

        def client_of(name):
            if name not in running and name == "standin":
                cluster = stack.enter_context(Cluster(tmp_path_factory.mktemp("cluster")))
                cluster.start_service()
                cluster.start_worker(request.getfixturevalue("standin_gpu"), device="cuda")
                running[name] = stack.enter_context(cluster.client())
            elif name not in running:
                running[name] = stack.enter_context(gradserve.local(device="cuda:0" if name == "cuda" else name))
            return running[name]

        yield client_of


@pytest.fixture(params=ACCELERATORS)
def accelerated_client(request, clients):
    return clients(request.param)


@pytest.fixture(params=["cpu", *ACCELERATORS])
def any_client(request, clients):
    return clients(request.param)
