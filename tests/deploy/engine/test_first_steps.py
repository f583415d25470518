"""From `docker compose up` to the README's jobs, and what confines the containers meanwhile."""

import json
import runpy

import httpx
import numpy as np
import pytest
import redis
import torch
import torch.nn.functional as F

import gradserve
from tests.deploy.engine.docker import docker

pytestmark = [pytest.mark.compose, pytest.mark.compose_core, pytest.mark.timeout(1800)]

USERS = {"redis": "999", "service": "10001", "worker": "10001"}
READER = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, path):
        super().__init__(1, 1)
        open(path).read()
"""


def test_the_manuals_commands_run_a_job_and_make_a_key(deployment):
    *_, verdict, key_of_alice = deployment.first_output.splitlines()
    assert "gave the right gradient" in verdict
    assert len(deployment.get("/v1/jobs", deployment.first_key()).json()["items"]) >= 1
    assert deployment.get("/v1/jobs", key_of_alice).json()["items"] == []
    assert deployment.get("/v1/jobs", "owner").status_code == 401
    assert httpx.get(f"{deployment.url}/v1/jobs", timeout=60, trust_env=False).status_code == 401


def test_the_readmes_python_example(deployment, monkeypatch, capsys):
    monkeypatch.setattr(gradserve, "local", deployment.client)  # as the example's own comment offers
    monkeypatch.chdir(deployment.folder)
    exec(deployment.commands_in("README.md", "client.hvp"), example := {})
    assert capsys.readouterr().out.startswith("True\n")
    assert "<svg" in (deployment.folder / "density.svg").read_text()
    inputs, targets = map(torch.cat, zip(*example["batches"], strict=True))
    torch.testing.assert_close(example["r"].hvp, hvp_by_autograd(example["model"], inputs, targets, example["v"]))


def test_the_readmes_curl_example(deployment):
    key, folder = deployment.first_key(), deployment.folder
    commands = deployment.commands_in("README.md", "curl ").replace("curl ", f"curl -H 'Authorization: Bearer {key}' ")
    record = json.loads(deployment.shell(commands))
    assert record["status"] == "succeeded"

    model, batch = runpy.run_path(folder / "examples/net.py")["Net"](), np.load(folder / "batch.npz")
    model.load_state_dict(torch.load(folder / "net.pt"))
    inputs, targets = torch.tensor(batch["input"]).float(), torch.tensor(batch["target"])
    with deployment.client() as client:
        product = client.job(record["id"]).result().hvp
    torch.testing.assert_close(product, hvp_by_autograd(model, inputs, targets, torch.load(folder / "v.pt")))


def hvp_by_autograd(model, inputs, targets, vector):
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradient = torch.autograd.grad(F.cross_entropy(model(inputs), targets), parameters, create_graph=True)
    return dict(zip(names, torch.autograd.grad(gradient, parameters, [vector[name] for name in names]), strict=True))


@pytest.mark.parametrize("service", USERS)
def test_the_kernel_says_that_a_container_is_confined(deployment, service):
    lines = deployment.exec(service, "cat", "/proc/1/status").splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    assert set(status["Uid"]) == {USERS[service]}
    assert int(status["CapBnd"][0], 16) == 0
    assert (status["NoNewPrivs"], status["Seccomp"]) == (["1"], ["2"])
    mounts = [line.split() for line in deployment.exec(service, "cat", "/proc/mounts").splitlines()]
    writable = {place: options.startswith("rw") for _, place, _, options, *_ in mounts}
    assert not writable["/"]
    assert not writable["/secrets/redis"]


def test_jobs_are_confined_under_dockers_own_seccomp_profile(deployment):
    with deployment.client() as client:
        (slot,) = client.workers()
    assert (slot.confinement, slot.warnings) == (["landlock", "seccomp"], [])


def test_a_job_cannot_read_the_password_that_its_worker_can(deployment, tmp_path):
    path = "/secrets/redis/password"
    assert deployment.exec("worker", "cat", path) == deployment.redis_password()
    (tmp_path / "net.py").write_text(READER)
    model = gradserve.Source(tmp_path / "net.py", "Net", args=[path])
    with deployment.client() as client, pytest.raises(gradserve.SandboxViolation, match=path):
        client.grad(model, (torch.ones(1, 1), torch.ones(1, 1)), loss="mse")


def test_redis_wants_its_password(deployment):
    with redis.Redis(deployment.address_of("redis"), retry=None) as anyone, pytest.raises(redis.AuthenticationError):
        anyone.ping()


def test_no_secret_is_in_a_log_a_command_line_or_a_containers_settings(deployment):
    containers = [deployment.container(service) for service in USERS]
    shown = deployment.compose("logs") + docker("inspect", *containers)
    shown += "".join(docker("top", container) for container in containers)
    for secret in (deployment.first_key(), deployment.redis_password()):
        assert len(secret) >= 32
        assert secret not in shown


@pytest.mark.parametrize("service", ["service", "worker"])
def test_the_doctor_finds_nothing_wrong(deployment, service):
    assert "warning" not in deployment.exec(service, "gradserve", "doctor")


def test_the_service_draws_plots_with_no_torch(deployment):
    find_torch = "import importlib.util; print(importlib.util.find_spec('torch'))"
    assert deployment.exec("service", "python", "-c", find_torch) == "None"
    with deployment.client() as client:
        result = client.density(torch.nn.Linear(4, 2), (torch.randn(8, 4), torch.randn(8, 2)), loss="mse")
    assert "<svg" in deployment.get(f"/v1/jobs/{result.id}/plot.svg", deployment.first_key()).text
