"""A kind is added as two files, in a copy of the source, and is used in every way before anything is generated."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gradserve
import gradserve_common
import gradserve_worker

DEFINITION = '''
from typing import Literal

from pydantic import Field

from gradserve_common.protocol.examples import WITHOUT_LOSS
from gradserve_common.protocol.fields import ModelRequest
from gradserve_common.protocol.files import Tensors
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import Returns, Tensor


class ToyRequest(ModelRequest):
    """`weights` times `k`."""

    kind: Literal["toy"]
    weights: Tensors = Field(description="What to scale.")
    k: float = Field(1.0, description="The factor, where eigen has a count.")


class ToyReturns(Returns):
    scaled: Tensor = Field(description="The product.")
    came_as_file: bool = Field(description="Whether the weights did.")


KIND = Kind(ToyRequest, ToyReturns, example={**WITHOUT_LOSS, "weights": {"inline": [1.0, 2.0]}, "k": 0.5})
'''
RUNNER = """
from gradserve_worker.sandbox.job import Outcome
from gradserve_worker.sandbox.loading.files.reading import read_tensors


def run(job):
    weights = read_tensors(job, job.request.weights, what="weights", code="invalid_data")
    return Outcome({"came_as_file": job.request.weights.inline is None}, {"scaled": job.request.k * weights})
"""
USER = """
import asyncio, json, subprocess, sys
import httpx, numpy, torch, gradserve

model, x, weights = torch.nn.Linear(2, 2), torch.ones(1, 2), torch.tensor([1.0, 2.0])
numpy.save("x.npy", x.numpy()), numpy.save("weights.npy", weights.numpy()), torch.save(model, "model.pt")

async def awaited(url):
    async with gradserve.AsyncClient(url) as client:
        return await client.toy(model, x, weights=weights, k=0.5)

with gradserve.Client() as client, httpx.Client(base_url=client.url, trust_env=False) as http:
    options = "--model model.pt --data x.npy --weights weights.npy -k 0.5 --detach".split()
    command = [sys.executable, "-m", "gradserve", "run", "toy", *options, "--url", client.url]
    by_command = subprocess.check_output(command)
    example = http.get("/openapi.json").json()["components"]["schemas"]["ToyRequest"]["examples"][0]
    results = {
        "sdk": client.toy(model, x, weights=weights, k=0.5),
        "async": asyncio.run(awaited(client.url)),
        "command": client.job(by_command.decode().strip()).result(),
        "http": client.job(http.post("/v1/jobs", json=example).json()["id"]).result(),
    }
print(json.dumps({way: [result.scaled.tolist(), result.came_as_file] for way, result in results.items()}))
"""
READER = "import gradserve, inspect; print(inspect.signature(gradserve.Client.toy), gradserve.ToyResult.__doc__)"
MEMORY_MIB, RESULT_MIB = 64, 256
PILE_DEFINITION = '''
from typing import Literal

from pydantic import Field

from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.files import Stored
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.returns import NestedTensors, Returns


class PileRequest(Request):
    """Rows of a MiB, each filled with its number, or the sum of such rows."""

    kind: Literal["pile"]
    rows: int = 0
    earlier: Stored | None = None


class PileReturns(Returns):
    pile: NestedTensors = Field(None)
    total: float = 0


KIND = Kind(PileRequest, PileReturns, example={}, stays_on_service=True, uses_shelf=True)
'''
PILE_RUNNER = """
import torch

from gradserve_worker.sandbox.job import Outcome
from gradserve_worker.sandbox.loading.results import read_result
from gradserve_worker.sandbox.passes.shelf import ScratchShelf


def run(job):
    shelf = ScratchShelf(job.host.scratch)
    if stored := job.request.earlier or job.request.result_as_data:
        pile, total = read_result(job, stored, "earlier", ["pile"]).tensors["pile"], 0.0
        for row in pile["rows"]:
            total += row.mean().item() * pile["scale"]
            shelf.release(row)
        return Outcome({"total": total})
    rows = shelf.rows()
    for number in range(job.request.rows):
        rows.append(torch.full((1, 2**18), float(number)))
    return Outcome({}, {"pile": {"rows": rows.joined(), "scale": 2}})
"""
PILE_USER = f"""
import json, pickle, httpx, gradserve
from gradserve_common.protocol.registry import KINDS

limits, batch = {{"memory_mib": {MEMORY_MIB}}}, "batch"
open(batch, "w").close()

def error_of(step):
    try:
        step()
    except (AttributeError, gradserve.GradserveError) as error:
        return str(error)

with gradserve.Client() as client, httpx.Client(base_url=client.url, trust_env=False, timeout=60) as http:
    def sent(request):
        return http.post("/v1/jobs", json=request, headers={{"Prefer": "wait=30"}}).json()

    made = pickle.loads(pickle.dumps(client.pile(batch, rows={RESULT_MIB}, limits=limits)))
    reads = [client.pile(batch, earlier=made, limits=limits), client.pile(made, limits=limits)]
    by_id = sent({{"kind": "pile", "data": [{{"inline": [0]}}], "earlier": made.id}})
    small = client.job(client.pile(batch, rows=2).id)
    print(json.dumps({{
        "bytes": made.record.result_bytes,
        "totals": [*(result.total for result in reads), by_id["values"]["total"]],
        "peaks": [result.stats.peak_memory_mib for result in (made, *reads)],
        "here": [list(result.tensors) for result in (made, small.result(), small.result(download=True))],
        "not_here": error_of(lambda: made.pile),
        "other_kind": error_of(lambda: client.pile(batch, earlier=sent(KINDS["grad"].example_request)["id"])),
    }}))
"""
SERVER = """
import sys, gradserve

with gradserve.local(workers=1) as client:
    print(client.url, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python on a copy of the source that has the new kinds, beside a service from that copy."""
    folder = tmp_path_factory.mktemp("kinds")
    source = folder / "source"
    drafts = shutil.ignore_patterns("*.pyc.*")  # which another process may be about to rename
    for package in (gradserve, gradserve_common, gradserve_worker):
        shutil.copytree(Path(package.__file__).parent, source / package.__name__, ignore=drafts)
    for name, definition, runner in [("toy", DEFINITION, RUNNER), ("pile", PILE_DEFINITION, PILE_RUNNER)]:
        (source / f"gradserve_common/protocol/kinds/{name}.py").write_text(definition)
        (source / f"gradserve_worker/sandbox/jobs/{name}.py").write_text(runner)
    environment = os.environ | {"PYTHONPATH": str(source)}
    there = {"cwd": folder, "env": environment, "text": True}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes, **there) as server:
        environment["GRADSERVE_URL"] = server.stdout.readline().strip()
        assert environment["GRADSERVE_URL"], "the service did not start"
        yield lambda *arguments: subprocess.check_output([sys.executable, *arguments], **there)


def test_a_result_larger_than_memory_stays_on_the_service_and_is_read_there(python):
    seen = json.loads(python("-c", PILE_USER))
    assert seen["bytes"] > RESULT_MIB * 2**20
    assert seen["totals"] == [2 * sum(range(RESULT_MIB))] * 3
    assert max(seen["peaks"]) < MEMORY_MIB
    assert seen["here"] == [[], [], ["pile"]]
    assert "stays on the service" in seen["not_here"]
    assert "The field earlier is the result of the grad job" in seen["other_kind"]


def test_a_kind_is_one_definition_and_one_runner(python):
    assert json.loads(python("-c", USER)) == {
        way: [[0.5, 1.0], way != "http"] for way in ("sdk", "async", "command", "http")
    }
    python("-m", "gradserve._kinds.generate")
    shown = python("-c", READER)
    assert all(part in shown for part in ("weights: ", "k: float = 1.0", "ToyResult", "scaled: The product."))
