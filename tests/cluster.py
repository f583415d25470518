"""Redis, the service and workers as separate processes, for tests that start, stop and kill them."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from itertools import cycle
from pathlib import Path

import httpx
import psutil
import redis

import gradserve
from gradserve.admin.redis import EmbeddedRedis

PORT_BLOCKS = range(20_000, 30_000, 250)  # below those that the kernel gives to connections, and to who binds port 0


def eventually(check, within=30):
    """The first true answer of `check`."""
    deadline = time.monotonic() + within
    while not (answer := check()):
        assert time.monotonic() < deadline, f"still not so after {within} s"
        time.sleep(0.02)
    return answer


@cache
def _own_ports():
    """A block is this process's for as long as it lives, since it keeps the first port bound."""
    for first in PORT_BLOCKS:
        with suppress(OSError), socket.socket() as claim:
            claim.bind(("127.0.0.1", first))
            claim.detach()
            return cycle(range(first + 1, first + PORT_BLOCKS.step))
    raise OSError(f"the first port of each block in {PORT_BLOCKS} is taken")


def free_port():
    """It stays free until the test uses it, and while a server on it restarts."""
    for _ in range(PORT_BLOCKS.step):
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("127.0.0.1", port := next(_own_ports())))
            return port
    raise OSError("no port is free for this process's tests")


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Cluster:
    """Starts with Redis alone. Settings are given by their names in lower case."""

    def __init__(self, folder, **settings):
        self._sockets = tempfile.TemporaryDirectory(prefix="gradserve-test-")
        self._embedded = EmbeddedRedis(folder / "redis", Path(self._sockets.name))
        self._processes = []
        self.blobs = folder / "blobs"
        self.log = folder / "cluster.log"
        self.settings = {"redis_url": self._embedded.url, "blob_url": self.blobs, "port": free_port(), **settings}
        self.url = f"http://127.0.0.1:{self.settings['port']}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.redis = redis.Redis.from_url(self._embedded.url, decode_responses=True)
        self.redis_process = self.start_redis()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            self.kill(process)
        self.http.close()
        self.redis.close()
        self._sockets.cleanup()
        print(self.log.read_text()[-5000:])  # shown if the test fails

    def environment(self, **settings):
        return os.environ | {f"GRADSERVE_{name.upper()}": str(it) for name, it in (self.settings | settings).items()}

    def client(self, api_key=None, **options):
        return gradserve.Client(self.url, api_key, **options)

    def drafts(self):
        return [path for path in (self.blobs / "drafts").glob("*/*") if path.name != "lock"]

    def start_redis(self):
        process = self._start(self._embedded.command, os.environ, self._embedded.configuration)
        eventually(self._embedded.is_listening)
        return process

    def start_service(self, **settings):
        process = self._start([sys.executable, "-m", "gradserve", "api"], self.environment(**settings))
        eventually(lambda: self._answers(f"http://127.0.0.1:{(self.settings | settings)['port']}/healthz"), within=90)
        return process

    def start_worker(self, variables=None, **settings):
        """Returns once it has a slot that takes jobs."""
        environment = self.environment(**{"device": "cpu", "threads": 1} | settings) | (variables or {})
        process = self._start([sys.executable, "-m", "gradserve", "worker"], environment)

        def announced():
            assert process.poll() is None, "the worker exited"
            return any(f"-{process.pid}-" in slot for slot in self.redis.hkeys("gs:workers"))

        eventually(announced, within=90)
        return process

    def kill(self, process):
        if process.poll() is None:
            process.send_signal(signal.SIGKILL)
        process.wait()

    def _start(self, command, environment, stdin=b""):
        with self.log.open("ab") as log:
            process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log)
        with process.stdin:
            process.stdin.write(stdin)
        self._processes.append(process)
        return process

    def _answers(self, url):
        with suppress(httpx.TransportError):
            return self.http.get(url).is_success
        return False
