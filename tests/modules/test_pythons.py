"""A client and a worker under different Pythons. OTHER_PYTHON names one that has gradserve's dependencies."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.pythons, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
SERVE = "import gradserve\nwith gradserve.local(device='cpu') as client: print(client.url, flush=True); input()"
TOO_NEW = """
import itertools, sys, gradserve, torch

def syntax(model, batch):
    type Row = list[float]
    return model(batch).sum()

def library(model, batch):
    return model(batch).sum() * len(list(itertools.batched("abc", 2)))

for objective in (syntax, library):
    try:
        gradserve.Client(sys.argv[1]).grad(torch.nn.Linear(1, 1), torch.ones(1, 1), objective=objective)
    except gradserve.JobError as error:
        print(error.message, error.hint)
"""


def output_of(python, *arguments):
    done = subprocess.run([python, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def other():
    if not os.environ.get("OTHER_PYTHON"):
        pytest.fail("Set OTHER_PYTHON, or run `make python-check`.")
    return os.environ["OTHER_PYTHON"]


@pytest.fixture(scope="module")
def versions(other):
    python, library = output_of(
        other, "-c", "import sys, torch; print(sys.version.split()[0], torch.__version__)"
    ).split()
    assert release(python) != release(sys.version), "OTHER_PYTHON is the same Python as this one"
    return {"Python": python, "torch": library}


def release(version):
    return tuple(map(int, version.split(".")[:2]))


@contextmanager
def service_under(python):
    with subprocess.Popen([python, "-c", SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as service:
        try:
            url = service.stdout.readline().strip()
            assert url, "The service did not start."  # a client without a URL would go to the default one
            yield url
        finally:
            service.communicate("\n")


def check_every_case(python, url, versions):
    outcomes = json.loads(output_of(python, "-m", "tests.modules.every_case", url))
    assert {case: outcome["error"] for case, outcome in outcomes.items() if "error" in outcome} == {}
    said = " ".join(outcomes["tied"]["warnings"])
    differ = release(versions["torch"]) != release(torch.__version__)
    assert (versions["torch"] in said and str(torch.__version__) in said) == differ


def test_the_other_client_with_this_worker(client, other, versions):
    check_every_case(other, client.url, versions)


def test_this_client_with_the_other_worker(other, versions):
    with service_under(other) as url:
        check_every_case(sys.executable, url, versions)


def test_what_is_too_new_for_the_worker_names_both_pythons(client, other, versions, tmp_path):
    if not release(sys.version) < (3, 12) <= release(versions["Python"]):
        pytest.skip("needs a worker under 3.11")
    (tmp_path / "new.py").write_text(TOO_NEW)
    errors = output_of(other, tmp_path / "new.py", client.url).splitlines()
    assert ["cannot compile" in errors[0], "batched" in errors[1]] == [True, True]
    for error in errors:
        assert f"Python {versions['Python']}, and the worker has {sys.version.split()[0]}" in error


def test_packing_under_the_other_python(other):
    output_of(other, "-m", "pytest", "-q", "tests/wire/test_modules.py", "tests/sandbox/loading/test_model_module.py")
