"""Every part starts with 1,024 descriptors, as under most shells and under Docker."""

import re
import resource
import socket
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.cluster import Cluster
from tests.deploy.compose import ROOT
from tests.service.line_job import send

CLIENTS = 1100
HARD = resource.getrlimit(resource.RLIMIT_NOFILE)[1]


@contextmanager
def soft_limit(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, HARD))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.skipif(HARD < 4096, reason="needs a hard limit of 4,096 descriptors")
def test_over_a_thousand_clients_wait_while_a_job_runs(tmp_path):
    with ExitStack() as stack:
        with soft_limit(1024):
            cluster = stack.enter_context(Cluster(tmp_path))
            parts = cluster.redis_process, cluster.start_service(), cluster.start_worker()
        stack.enter_context(soft_limit(4096))
        assert all(psutil.Process(part.pid).rlimit(psutil.RLIMIT_NOFILE)[0] > 4000 for part in parts)

        path = send(cluster.http, device="cuda").headers["Location"]
        address = "127.0.0.1", cluster.settings["port"]
        clients = [stack.enter_context(socket.create_connection(address, timeout=60)) for _ in range(CLIENTS)]
        for client in clients:
            client.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nPrefer: wait=120\r\n\r\n".encode())
        assert send(cluster.http, {"Prefer": "wait=60"}).json()["status"] == "succeeded"
        cluster.http.post(f"{path}/cancel")
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}


def test_no_code_of_ours_calls_select():
    sources = [path for part in ("client", "common", "service", "worker") for path in (ROOT / part).rglob("*.py")]
    assert [path for path in sources if re.search(r"\bselect\.select\(|from select import", path.read_text())] == []
