"""A job whose libraries a nursery has imported must get what a `fresh` job gets, and be as confined."""

import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import gradserve
from gradserve_common.settings import Settings
from gradserve_worker.supervisor.machine.devices import plan_devices
from gradserve_worker.supervisor.machine.environment import zygote_environment
from tests.cluster import Cluster, eventually

SLOW = "import os, time\ntime.sleep(0.03)\nIMPORTER = os.getpid()\n"
LIBRARIES = {
    "drawing": "import random, torch\nDRAWN = torch.rand(()).item(), random.random()\nCALLS = []",
    "patching": "import torch\ntorch.special.expit = torch.tanh",
    "reading": "MODE = os.environ.get('MODE')\nCOPY = dict(os.environ)",
    "binding": "from torch.nn.functional import relu\nfrom numpy import sin",
    "threaded": "import threading\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()",
    "opening": "FILE = open(__file__, 'rb', buffering=0)",
    "homely": "CACHE = os.path.expanduser('~/cache')",
    "peeking": "try: open(os.path.dirname(__file__) + '/private.txt')\nexcept OSError as error: SAW = error.errno",
}
MODEL = """\
import os, random, sys, torch
def build(code, seen=""):
    exec(code, globals())
    return torch.nn.Linear(4, 2)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    for name, text in LIBRARIES.items():
        (folder / f"{name}.py").write_text(f"{SLOW}{text}\n")
    (folder / "private.txt").write_text("private")
    with Cluster(folder, api_keys="ann:ann-key,bob:bob-key") as cluster:
        cluster.start_service()
        worker = cluster.start_worker({"PYTHONPATH": str(folder)})
        with cluster.client("ann-key") as ann, cluster.client("bob-key") as bob:
            yield SimpleNamespace(ann=ann, bob=bob, worker=worker.pid)


@pytest.fixture
def run(site, tmp_path):
    """Runs statements, and gives what they print. Each test has a file of its own, and so starts with no habit."""
    (tmp_path / "model.py").write_text(f"{MODEL}# {tmp_path}\n")

    def printed(code, client=site.ann, **fields):
        model = gradserve.Source(tmp_path / "model.py", "build", args=[textwrap.dedent(code)])
        result = client.grad(model, torch.ones(1, 4), loss="sum", seed=3, env=[], **fields)
        return [*client.job(result.id).logs().split(), result.loss]

    return printed


def was_ahead(library):
    return f"import {library}; print({library}.IMPORTER != os.getpid())\n"


def test_a_library_is_imported_once_and_keeps_nothing_of_a_job(run):
    code = was_ahead("drawing") + "drawing.CALLS.append(1); print(drawing.CALLS, drawing.DRAWN, random.random())"
    first, second, third, fresh = run(code), run(code), run(code), run(code, isolation="fresh")
    assert [it[0] for it in (first, second, third, fresh)] == ["False", "True", "True", "False"]
    assert first[1:] == second[1:] == third[1:] == fresh[1:]


def test_another_tenant_has_another_nursery(run, site):
    code = "import drawing; print(drawing.IMPORTER)"
    importers = [[run(code, client)[0] for _ in range(2)] for client in (site.ann, site.bob)]
    assert len({*importers[0], *importers[1]}) == 4


@pytest.mark.parametrize(
    ("library", "code"),
    [
        ("patching", "print(torch.special.expit(torch.ones(())).item(), 'patching' in sys.modules)"),
        ("reading", "os.environ['MODE'] = 'mine'; import reading; print(reading.MODE)"),
        ("reading", "os.environ['READING_X'] = 'mine'; import reading; print(reading.COPY.get('READING_X'))"),
        ("binding", "torch.nn.functional.relu = abs; import binding; print(binding.relu is abs)"),
        ("homely", "import homely; print(open(homely.CACHE, 'w').write('text'))"),
    ],
)
def test_a_wrong_guess_changes_no_answer(run, library, code):
    assert [run(was_ahead(library))[0] for _ in range(2)] == ["False", "True"]
    assert run(code) == run(code) == run(code, isolation="fresh")


def test_a_library_that_is_imported_after_any_patch_sees_it(run):
    code = "import numpy; numpy.sin = abs; import binding; print(binding.sin is abs)"
    assert [run(code)[0] for _ in range(3)] == ["True"] * 3


def test_a_variable_that_the_library_does_not_read_costs_no_import(run):
    assert [run("os.environ['OTHER'] = '1'\n" + was_ahead("reading"))[0] for _ in range(2)] == ["False", "True"]


@pytest.mark.parametrize("library", ["threaded", "opening"])
def test_a_library_that_cannot_be_shared_is_imported_by_each_job(run, library):
    assert [run(was_ahead(library))[0] for _ in range(3)] == ["False"] * 3


def test_a_nursery_and_its_sandboxes_are_confined(run, site):
    code = was_ahead("peeking") + textwrap.dedent(f"""
        print(peeking.SAW)
        for act in (
            os.fork,
            lambda: os.kill(os.getppid(), 0),
            lambda: os.listdir(".."),
            lambda: open(f"/proc/{{os.getppid()}}/status"),
            lambda: open("/proc/{site.worker}/environ"),
            lambda: __import__("socket").socket(),
        ):
            try:
                print(act())
            except PermissionError:
                print("refused")
    """)
    run(code)
    assert run(code)[:-1] == ["True", "13", *["refused"] * 6]


def test_its_litter_is_removed_and_its_death_costs_no_job(run):
    code = was_ahead("drawing") + "os.mkdir('shut', 0o300); open('shut/file', 'w'); print(os.getppid(), os.getcwd())"
    run(code)
    _, nursery, scratch, _ = run(code)
    eventually(lambda: not list(Path(scratch).parent.glob(f"*{Path(scratch).name}")))
    psutil.Process(int(nursery)).kill()
    eventually(lambda: not psutil.pid_exists(int(nursery)))
    assert run(code)[0] == "True"


def test_pyarrow_leaves_a_process_fit_to_be_forked(tmp_path):
    device = plan_devices(Settings(device="cpu"))[0]
    program = "import pyarrow; from gradserve_worker.sandbox.linux import can_fork; print(can_fork())"
    said = subprocess.check_output([sys.executable, "-c", program], env=zygote_environment(device, tmp_path), text=True)
    assert said.strip() == "True"
