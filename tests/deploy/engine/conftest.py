"""These tests run the compose files on a real Docker engine: `make compose-check`."""

import os
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from tests.deploy.compose import ROOT, compose_command
from tests.deploy.engine.checkouts import check_out_working_tree
from tests.deploy.engine.docker import has_engine, new_name, output_of, remove_images
from tests.deploy.engine.machine import WORKER_MIB, Machine


class BaseImages(NamedTuple):
    python_image: str
    redis_image: str


@pytest.fixture(scope="session")
def base_images():
    """Stand-ins made for this run, or the two that BASE_IMAGES names, such as "python:3.12-slim redis:8-alpine"."""
    if not has_engine():
        pytest.skip("needs a Docker engine")
    compose_command()
    if names := os.environ.get("BASE_IMAGES"):
        yield BaseImages(*names.split())
        return
    prefix = new_name()
    images = BaseImages(f"{prefix}-python", f"{prefix}-redis")
    try:
        output_of(ROOT / "docker/stand-ins.sh", *images)
        yield images
    finally:
        remove_images(prefix)


@pytest.fixture(scope="session")
def new_machine(base_images, tmp_path_factory):
    """Takes the variables of its .env, and starts nothing."""
    machines = []
    common = {
        "GRADSERVE_PYTHON_IMAGE": base_images.python_image,
        "GRADSERVE_REDIS_IMAGE": base_images.redis_image,
        "TORCH_INDEX": "",
        "GRADSERVE_REQUIRE_CONFINEMENT": 1,
        "GRADSERVE_WORKER_GRACE": "1m",
        "GRADSERVE_WORKER_MEMORY": f"{WORKER_MIB}m",
    }

    @contextmanager
    def new_machine(check_out=check_out_working_tree, **variables):
        check_out(folder := tmp_path_factory.mktemp("machine"))
        machines.append(machine := Machine(folder, new_name(), common | variables))
        try:
            yield machine
        finally:
            machine.remove()

    yield new_machine
    for machine in machines:  # only now, since they are the cache of a builder that has no other
        remove_images(machine.project)


@pytest.fixture(scope="session")
def deployment(new_machine):
    """Started by the manual's first commands. Shared by the tests that leave it as they found it."""
    with new_machine() as machine:
        machine.build()
        machine.first_output = machine.shell(machine.commands_in("docs/how-to/deploy.md", "docker/smoke.py"))
        yield machine
