"""A kind is added as two files, in a copy of the source, and is used in every way before anything is generated."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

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

with gradserve.local(workers=1) as client, httpx.Client(base_url=client.url, trust_env=False) as http:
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


def test_a_kind_is_one_definition_and_one_runner(tmp_path):
    source = tmp_path / "source"
    for package in (gradserve, gradserve_common, gradserve_worker):
        shutil.copytree(Path(package.__file__).parent, source / package.__name__)
    (source / "gradserve_common/protocol/kinds/toy.py").write_text(DEFINITION)
    (source / "gradserve_worker/sandbox/jobs/toy.py").write_text(RUNNER)

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(source)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert json.loads(python("-c", USER)) == {
        way: [[0.5, 1.0], way != "http"] for way in ("sdk", "async", "command", "http")
    }
    python("-m", "gradserve._kinds.generate")
    shown = python("-c", READER)
    assert all(part in shown for part in ("weights: ", "k: float = 1.0", "ToyResult", "scaled: The product."))
