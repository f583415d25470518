"""A device that fails by no job's fault. A file stands for its health."""

import subprocess
import sys

import pytest
import torch

import gradserve
from tests.cluster import Cluster, eventually
from tests.devices.fixtures import patched
from tests.worker.faults import BATCH, Sound, assert_serves

FAILS_WHILE_FLAGGED = """
import os, sys
if "gradserve_worker.sandbox" in sys.orig_argv:
    import torch
    working = torch.nn.Conv2d.forward
    def forward(self, x):
        if os.path.exists(os.path.join(os.path.dirname(__file__), "broken")):
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        return working(self, x)
    torch.nn.Conv2d.forward = forward
"""
NO_LANDLOCK = """
import errno, sys
if "gradserve_worker.sandbox" in sys.orig_argv:
    import seccompy
    kernel = seccompy.Filter()
    kernel.errno("landlock_create_ruleset", errno.ENOSYS)
    kernel.load()
"""


class MeetsAnEccError(Sound):
    def act(self):
        error = torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
        error.error_code = 214
        raise error


def test_a_failed_device_leaves_service_until_it_works_again(tmp_path):
    with Cluster(tmp_path, lease_seconds=5) as cluster, cluster.client() as client:
        cluster.start_service()
        cluster.start_worker(patched(tmp_path / "patch", FAILS_WHILE_FLAGGED))

        with pytest.raises(gradserve.DeviceError) as caught:  # only the job says so
            client.grad(MeetsAnEccError(), BATCH, loss="cross_entropy")
        assert (caught.value.retryable, client.job(caught.value.job_id).record.attempts) == (True, 3)
        assert_serves(client)
        assert client.workers()[0].fault is None

        (tmp_path / "patch/broken").touch()
        job = client.submit("grad", MeetsAnEccError(), BATCH, loss="cross_entropy")
        assert "ECC" in eventually(lambda: client.workers()[0].fault)
        assert (job.status, job.record.attempts) == ("queued", 1)
        assert "No live worker" in job.record.warnings[0]
        assert cluster.http.get("/readyz").status_code == 503
        job.cancel()

        (tmp_path / "patch/broken").unlink()
        eventually(lambda: client.workers()[0].fault is None)
        assert_serves(client)


def test_a_kernel_without_landlock_is_reported_and_can_be_made_fatal(cluster, tmp_path):
    variables = patched(tmp_path / "patch", NO_LANDLOCK)
    cluster.start_service()
    cluster.start_worker(variables)
    with cluster.client() as client:
        (worker,) = client.workers()
        assert_serves(client)
    assert "landlock" not in worker.confinement
    assert "Landlock" in worker.warnings[0]
    assert "not fully confined" in cluster.log.read_text()

    environment = cluster.environment(device="cpu", require_confinement=1) | variables
    strict = subprocess.run(
        [sys.executable, "-m", "gradserve", "worker"], env=environment, capture_output=True, text=True
    )
    assert strict.returncode == 78
    assert "GRADSERVE_REQUIRE_CONFINEMENT" in strict.stderr
