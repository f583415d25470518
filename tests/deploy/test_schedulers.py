"""The Slurm script and the Kubernetes manifests name settings and metrics that exist."""

import os
import re
import subprocess

import yaml

from gradserve_common.settings import Settings
from tests.deploy.compose import ROOT


def test_the_batch_script_starts_a_worker_with_the_settings_as_written(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$*"\nprintenv GRADSERVE_REDIS_URL\n')
    (tmp_path / "srun").chmod(0o700)
    url = "rediss://:a$b@127.0.0.1:1/0?x=1&y=2;z"
    (tmp_path / "worker.env").write_text(f"# the hub\n\nGRADSERVE_REDIS_URL={url}")
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "3"}
    command = ["bash", ROOT / "deploy/worker.sbatch", tmp_path / "worker.env"]
    printed = subprocess.check_output(command, env=environment, text=True)
    assert printed.splitlines() == ["--cpus-per-task=3 gradserve worker", url]


def test_the_manifests_scale_the_workers_by_metrics_that_the_service_has(client, http):
    workers, scaling = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = workers["spec"]["template"]["spec"]["containers"]
    settings = {variable["name"].removeprefix("GRADSERVE_").lower(): variable["value"] for variable in container["env"]}
    assert Settings(**settings).model_fields_set == settings.keys()
    assert scaling["spec"]["scaleTargetRef"]["name"] == workers["metadata"]["name"]
    metrics = re.findall(r"gradserve_\w+", scaling["spec"]["triggers"][0]["metadata"]["query"])
    assert [f"# TYPE {name} gauge" in http.get("/metrics").text for name in metrics] == [True, True]
