"""nginx on loopback, with the server block that the manual gives for TLS."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.cluster import eventually, free_port
from tests.machines.deployment import certify

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
MANUAL = Path(__file__).parents[2] / "docs/how-to/deploy.md"
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


class Proxy:
    """Passes each request to the first of the ports that is listening."""

    def __init__(self, folder, first, *spares):
        if NGINX is None:
            pytest.skip("needs `nginx` on PATH")
        folder.mkdir()
        certify(folder, "proxy", "-addext", "subjectAltName=IP:127.0.0.1")
        self._port = free_port()
        self.url = f"https://127.0.0.1:{self._port}"
        (server,) = re.findall(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)
        for theirs, ours in {
            "listen 443": f"listen 127.0.0.1:{self._port}",
            "/etc/ssl/gradserve.crt": f"{folder}/proxy.pem",
            "/etc/ssl/gradserve.key": f"{folder}/proxy.key",
            "http://127.0.0.1:8000": "http://services",
        }.items():
            assert theirs in server, f"the manual's example no longer has {theirs}"
            server = server.replace(theirs, ours)
        services = [f"{first} max_fails=0", *(f"{port} max_fails=0 backup" for port in spares)]
        (folder / "nginx.conf").write_text(f"""
daemon off;
master_process off;
pid {folder}/nginx.pid;
events {{}}
http {{
    access_log off;
    {" ".join(f"{name}_temp_path {folder}/{name};" for name in TEMPORARY)}
    upstream services {{ {" ".join(f"server 127.0.0.1:{service};" for service in services)} }}
    {server}
}}
""")
        self._process = subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])

    def __enter__(self):
        try:
            eventually(self._is_listening)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _is_listening(self):
        assert self._process.poll() is None, "nginx exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
