"""A data folder that the released version wrote opens whole."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradserve

RELEASED = "680e395"
ROOT = Path(__file__).parents[2]
PACKAGES = ["client", "common", "curvature", "layers", "service", "worker"]


@pytest.fixture
def told(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASED, *PACKAGES], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this copy has no commit {RELEASED}")
    subprocess.run(["tar", "-x"], cwd=tmp_path, input=archive.stdout, check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(tmp_path / name) for name in PACKAGES)}
    script = Path(__file__).with_name("released_folder.py")
    subprocess.run([sys.executable, script, tmp_path], env=environment, check=True, timeout=150)
    told = torch.load(tmp_path / "told.pt")
    assert told["code"].startswith(str(tmp_path))
    return told


@pytest.mark.timeout(300)
def test_keys_and_jobs_in_every_state_open(told, tmp_path):
    settings = {"threads": 1, "api_keys": "bob:bobs-key", "max_tenant_cache_bytes": 0}
    with gradserve.local(data_dir=tmp_path / "data", **settings) as bob, gradserve.Client(bob.url, told["key"]) as ann:
        jobs = {name: (bob if name == "bob's" else ann).job(it) for name, it in told["ids"].items()}
        for name in ("running", "bob's"):
            assert_close(jobs[name].result(timeout=120).grad, told["grad"])
        assert jobs["running"].record.attempts == 2
        assert_close(jobs["queued"].result(timeout=60).grad, told["with dropout"])  # it has kept seed 0
        assert_close(jobs["long request"].result(timeout=60).grad["bias"], 60 * told["grad"]["bias"])
        ann.grad(nn.Linear(2, 2), torch.ones(1, 2), loss="sum")  # which evicts all that may be

        for name, stored in told["ended"].items():
            record = jobs[name].record.model_dump(mode="json")
            assert {field: record[field] for field in stored} == stored
        assert_close(jobs["blocking"].result().grad, told["grad"], rtol=0, atol=0)
        assert_close(jobs["tagged"].result().eigenvectors, told["eigenvectors"], rtol=0, atol=0)
        assert ("forward ran" in jobs["blocking"].logs(), jobs["canceled"].status) == (True, "canceled")
        assert [record.id for record in ann.jobs(tag="paper", brief=True)] == [jobs["tagged"].id]

        def status(method, path, key):
            headers = {"Authorization": f"Bearer {key}"}
            return httpx.request(method, bob.url + path, headers=headers, timeout=60, trust_env=False).status_code

        assert status("HEAD", f"/v1/blobs/{told['blob']}", told["key"]) == 200
        assert status("GET", f"/v1/jobs/{jobs['tagged'].id}/plot.svg", told["key"]) == 200
        assert status("GET", f"/v1/jobs/{jobs['tagged'].id}", "bobs-key") == 404
        assert status("GET", "/v1/jobs", told["revoked"]) == 401
        jobs["blocking"].delete()
