"""A cluster whose processes share only Redis, over TLS, and S3. Each has a disk of its own."""

import os
import subprocess
from urllib.parse import urlsplit

from gradserve_common.settings import MIB
from tests.cluster import Cluster, eventually, free_port
from tests.machines.seaweed import BUCKET, variables


def certify(folder, name, *options):
    files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem", "-subj", f"/CN={name}"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    subprocess.run(["openssl", "req", "-x509", *key, *files, *options], check=True, capture_output=True)


class Machines(Cluster):
    def __init__(self, folder, seaweed, relay):
        """Only the workers go through the relay."""
        self.folder, self._tls_port, self._seaweed, self._relay = folder, free_port(), seaweed, relay
        certify(folder, "ca", "-addext", "keyUsage=keyCertSign")
        leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        certify(folder, "redis", "-CA", folder / "ca.pem", "-CAkey", folder / "ca.key", *leaf)
        super().__init__(folder, blob_url=f"s3://{BUCKET}/team", cache_bytes=3 * MIB)
        self.untrusting_url = f"rediss://:{urlsplit(self._embedded.url).password or ''}@127.0.0.1:{self._tls_port}"
        self.settings["redis_url"] = f"{self.untrusting_url}?ssl_ca_certs={folder / 'ca.pem'}"

    def start_redis(self):
        tls = f"""
bind 127.0.0.1
tls-port {self._tls_port}
tls-auth-clients no
tls-cert-file {self.folder / "redis.pem"}
tls-key-file {self.folder / "redis.key"}
"""
        process = self._start(self._embedded.command, os.environ, self._embedded.configuration + tls.encode())
        eventually(self._embedded.is_listening)
        return process

    def environment(self, **settings):
        return super().environment(cache_dir=self.folder / f"disk-{os.urandom(4).hex()}", **settings) | variables(
            self._seaweed.port
        )

    def start_worker(self, **settings):
        return super().start_worker(variables(self._relay.port), **settings)
