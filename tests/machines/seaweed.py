"""SeaweedFS, a real S3 server, on loopback, and a relay in front of it that a test can cut."""

import json
import os
import select
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.cluster import eventually, free_port

KEY_ID, SECRET, BUCKET = "test-" + os.urandom(6).hex(), os.urandom(16).hex(), "jobs"
PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Seaweed:
    def __init__(self, folder):
        if (weed := shutil.which("weed")) is None:
            pytest.skip("needs `weed` on PATH: SeaweedFS, from conda-forge")
        identity = {"name": "test", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")  # each further one takes 2 s
        ports = {name: free_port() for name in PORTS}
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",  # the quicker to elect itself
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "100ms",
            "master.volumeSizeLimitMB": 200,
            "volume.max": 30,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.localSocket": "s3.sock",
            "s3.config": folder / "s3.json",
            "s3.ip.bind": "127.0.0.1",
            "s3.iam": "false",
            "s3.port.iceberg": 0,
        }
        self.port, self._filer = ports["s3.port"], f"http://127.0.0.1:{ports['filer.port']}"
        self._sockets = [f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock" for name, port in ports.items()]
        with (folder / "weed.log").open("wb") as log:
            command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
            self._process = subprocess.Popen(command, cwd=folder, env={"HOME": str(folder)}, stdout=log, stderr=log)

    def __enter__(self):
        try:
            eventually(self._takes_files, within=90)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        for path in self._sockets:
            with suppress(FileNotFoundError):
                Path(path).unlink()

    def _takes_files(self):
        assert self._process.poll() is None, "SeaweedFS exited"
        with suppress(httpx.TransportError), httpx.Client(trust_env=False, timeout=0.5) as http:
            http.get(f"http://127.0.0.1:{self.port}/status")
            # Only the first is quick: once it has data, the server takes no more until it is 15 s old.
            url = f"{self._filer}/buckets/{BUCKET}/first"
            return all(http.put(url, content=b"file").is_success for _ in range(2))
        return False


def variables(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "eu-west-1",
    }


class Relay:
    """Passes connections on to a port. It drops those that carry `cut`, and holds back what carries `hold`."""

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        self.cut = self.hold = self.answer_bytes = None
        self.requests, self.stopped = [], 0

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._pass, args=[self._listener.accept()[0]], daemon=True).start()

    def _pass(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(2**18)
                if not data or not (self._lets_ask(data) if source is client else self._lets_answer(data)):
                    return
                (server if source is client else client).sendall(data)

    def _lets_ask(self, data):
        line = data[:400].partition(b"\r\n")[0].decode("latin-1")
        if not line.endswith(" HTTP/1.1"):
            return True
        self.requests.append(line)
        if self.hold is not None and self.hold in line:
            self.stopped += 1
            while self.hold is not None:
                time.sleep(0.02)
        if self.cut is not None and self.cut in line:
            self.stopped += 1
            return False
        return True

    def _lets_answer(self, data):
        """Drops one connection once `answer_bytes` have been answered."""
        if self.answer_bytes is not None:
            self.answer_bytes -= len(data)
            if self.answer_bytes < 0:
                self.answer_bytes = None
                return False
        return True
