"""SeaweedFS, a real S3 server, in a container on a network of its own."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from obstore.store import S3Store

from tests.cluster import eventually, free_port
from tests.deploy.engine.docker import docker, inspect, new_name

BUCKET, PREFIX = "jobs", "team"
# The server makes a bucket of a folder, and takes no file before it is ready.
PUT_A_FILE = f"""
from urllib.request import Request, urlopen
urlopen(Request("http://127.0.0.1:8888/buckets/{BUCKET}/first", b"file", method="PUT"), timeout=5)
"""


class Bucket:
    def __init__(self, host):
        """`host` is an address of this machine that containers reach, and that no other machine does."""
        self.host, self.port = host, free_port()
        self.key_id, self.secret = os.urandom(8).hex(), os.urandom(16).hex()
        self.variables = {
            "GRADSERVE_BLOB_URL": f"s3://{BUCKET}/{PREFIX}",
            "AWS_ENDPOINT_URL": f"http://{host}:{self.port}",
            "AWS_ACCESS_KEY_ID": self.key_id,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": "eu-west-1",
        }

    def paths(self):
        store = S3Store(
            BUCKET,
            prefix=PREFIX,
            endpoint=self.variables["AWS_ENDPOINT_URL"],
            access_key_id=self.key_id,
            secret_access_key=self.secret,
            region=self.variables["AWS_REGION"],
            client_options={"allow_http": True},
        )
        return [entry["path"] for entry in store.list().collect()]


@contextmanager
def serve_bucket(image, folder):
    if (weed := shutil.which("weed")) is None:
        pytest.skip("needs `weed` on PATH: SeaweedFS, from conda-forge")
    name = new_name()
    with ExitStack() as stack:
        network = docker("network", "create", name)
        stack.callback(docker, "network", "rm", network)
        bucket = Bucket(inspect(network)["IPAM"]["Config"][0]["Gateway"])
        keys = {"accessKey": bucket.key_id, "secretKey": bucket.secret}
        identities = {"identities": [{"name": "test", "credentials": [keys], "actions": ["Admin"]}]}
        (folder / "s3.json").write_text(json.dumps(identities))
        container = docker(
            *("create", "--name", name, "--network", name, "--publish", f"{bucket.host}:{bucket.port}:8333"),
            *("--volume", f"{Path(weed).resolve()}:/weed:ro", "--volume", f"{folder}/s3.json:/s3.json:ro"),
            *("--volume", "/data", image, "/weed", "server", "-dir=/data", "-ip=127.0.0.1", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=200", "-volume.max=30", "-volume.minFreeSpace=0"),
            *("-s3", "-s3.config=/s3.json", "-s3.ip.bind=0.0.0.0"),
        )
        stack.callback(docker, "rm", "--force", "--volumes", container)
        docker("start", container)
        put_a_file = ["docker", "exec", container, "python", "-c", PUT_A_FILE]
        eventually(lambda: subprocess.run(put_a_file, capture_output=True).returncode == 0, within=90)
        yield bucket
