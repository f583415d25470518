import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.cluster import Cluster
from tests.dashboard.chromium import submit
from tests.service.line_job import BATCH

QUIET = "--disable-background-networking --disable-component-update --disable-sync --no-first-run --disable-quic"


@pytest.fixture(scope="session")
def _shared_site(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("site"), api_keys="ann:a-key,bob:b-key") as cluster:
        cluster.start_service()
        cluster.http.headers["Authorization"] = "Bearer a-key"
        yield cluster


@pytest.fixture
def site(_shared_site):
    """An empty service with two tenants and no worker. Its `http` has the first tenant's key."""
    _shared_site.redis.flushall()
    return _shared_site


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """With a worker."""
    with Cluster(tmp_path_factory.mktemp("browser"), api_keys="ann:a-key") as cluster:
        cluster.start_service()
        cluster.start_worker()
        cluster.http.headers["Authorization"] = "Bearer a-key"
        yield cluster


@pytest.fixture
def start_long_job(service):
    """It outlasts any test, and is canceled after it, so that the next finds the worker free."""
    started = []

    def start():
        started.append(submit(service, "import time; time.sleep(0.2)", wait=0, data=[BATCH] * 3000))
        return started[-1]

    yield start
    for id in started:
        service.http.post(f"/v1/jobs/{id}/cancel")


@pytest.fixture(scope="module")
def browser():
    """With the back/forward cache, which Playwright would turn off."""
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs `chromium` on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=QUIET.split(), ignore_default_args=["--disable-back-forward-cache"]
        )
