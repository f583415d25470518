"""These tests run the compose files on a real Docker engine: `make compose-check`."""

import hashlib
import os
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from tests.deploy.compose import ROOT, compose_command
from tests.deploy.engine.checkouts import check_out_working_tree
from tests.deploy.engine.docker import docker, has_engine, output_of
from tests.deploy.engine.machine import Machine


class StandIns(NamedTuple):
    python_image: str
    redis_image: str


@pytest.fixture(scope="session")
def stand_ins():
    """They are kept, so that the next run finds the engine's build cache."""
    if not has_engine():
        pytest.skip("needs a Docker engine")
    compose_command()
    script = ROOT / "docker/stand-ins.sh"
    tag = hashlib.sha256(script.read_bytes()).hexdigest()[:12]
    images = StandIns(f"gradserve-stand-in-python:{tag}", f"gradserve-stand-in-redis:{tag}")
    if not all(docker("images", "--quiet", image) for image in images):
        output_of(script, *images)
    return images


@pytest.fixture(scope="session")
def new_machine(stand_ins, tmp_path_factory):
    """Takes the variables of its .env, and starts nothing."""
    machines = []
    common = {
        "GRADSERVE_PYTHON_IMAGE": stand_ins.python_image,
        "GRADSERVE_REDIS_IMAGE": stand_ins.redis_image,
        "TORCH_INDEX": "",
        "GRADSERVE_REQUIRE_CONFINEMENT": 1,
    }

    @contextmanager
    def new_machine(check_out=check_out_working_tree, **variables):
        check_out(folder := tmp_path_factory.mktemp("machine"))
        machines.append(machine := Machine(folder, f"gradserve-check-{os.urandom(4).hex()}", common | variables))
        try:
            yield machine
        finally:
            machine.remove()

    yield new_machine
    for machine in machines:  # only now, since they are the cache of a builder that has no other
        machine.remove_images()


@pytest.fixture(scope="session")
def deployment(new_machine):
    """Started by the manual's first commands. Shared by the tests that leave it as they found it."""
    with new_machine(GRADSERVE_WORKER_MEMORY="4g") as machine:
        machine.first_output = machine.shell(machine.commands_in("docs/deploy.md", "docker/smoke.py"))
        yield machine
