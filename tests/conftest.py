import os
import zlib

import httpx
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.cluster import Cluster

pytest_plugins = ["tests.devices.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Whatever the person running the tests has set up for their own use must not reach them.
for name in [name for name in os.environ if name.startswith("GRADSERVE_")]:
    del os.environ[name]

torch.manual_seed(0)  # for what the tests' modules draw as they are imported


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A test and its fixtures draw the same numbers in every run, and other numbers than any other test."""
    torch.manual_seed(zlib.crc32(item.nodeid.encode()))


@pytest.fixture(scope="session")
def client(clients):
    """The whole service with one CPU slot and no keys, shared by every test that does not harm it."""
    return clients("cpu")


@pytest.fixture
def http(client):
    with httpx.Client(base_url=client.url, timeout=60, trust_env=False) as http:
        yield http


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster
