"""Tensors in scratch files, and results that are written and read in pieces."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradserve_common
import gradserve_worker
from gradserve_common.wire import tensors
from gradserve_worker.sandbox.loading.files import mapped
from gradserve_worker.sandbox.passes.shelf import ScratchShelf

MEMORY_MIB, RESULT_MIB = 64, 256
DEFINITION = '''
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
RUNNER = """
import torch

from gradserve_worker.sandbox.job import Outcome
from gradserve_worker.sandbox.loading.results import read_result, result_as_data
from gradserve_worker.sandbox.passes.shelf import ScratchShelf


def run(job):
    shelf = ScratchShelf(job.host.scratch)
    if stored := job.request.earlier or result_as_data(job.request):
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
USER = f"""
import json, pickle, httpx, gradserve
from gradserve_common.protocol.registry import KINDS

limits, batch = {{"memory_mib": {MEMORY_MIB}}}, "batch"
open(batch, "w").close()

def error_of(step):
    try:
        step()
    except (AttributeError, gradserve.GradserveError) as error:
        return str(error)

with gradserve.local(workers=1) as client, httpx.Client(base_url=client.url, trust_env=False, timeout=60) as http:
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


def test_a_result_larger_than_memory_stays_on_the_service_and_is_read_there(tmp_path):
    source = tmp_path / "source"
    for package in (gradserve_common, gradserve_worker):
        shutil.copytree(Path(package.__file__).parent, source / package.__name__)
    (source / "gradserve_common/protocol/kinds/pile.py").write_text(DEFINITION)
    (source / "gradserve_worker/sandbox/jobs/pile.py").write_text(RUNNER)
    environment = os.environ | {"PYTHONPATH": str(source)}
    seen = json.loads(subprocess.check_output([sys.executable, "-c", USER], cwd=tmp_path, env=environment))

    assert seen["bytes"] > RESULT_MIB * 2**20
    assert seen["totals"] == [2 * sum(range(RESULT_MIB))] * 3
    assert max(seen["peaks"]) < MEMORY_MIB
    assert seen["here"] == [[], [], ["pile"]]
    assert "stays on the service" in seen["not_here"]
    assert "The field earlier is the result of the grad job" in seen["other_kind"]


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (300, 200), (1, 2, 40_000)])
def test_a_kept_tensor_is_written_as_it_was_given(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(mapped, "COPY_STEP_BYTES", 4096)
    given = torch.randn(shape[::-1], dtype=torch.float64).permute(tuple(reversed(range(len(shape)))))
    file = io.BytesIO()
    tensors.write([ScratchShelf(tmp_path).keep(given), given], file, cut=mapped.released_in_steps)
    assert all(written.equal(given) for written in tensors.decode(bytearray(file.getvalue())))
    assert not list(tmp_path.iterdir())
