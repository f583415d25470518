"""One machine of a deployment: a checkout with its .env, and a compose project that no real deployment shares."""

import json
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial
from pathlib import Path

import httpx

import gradserve
from tests.cluster import free_port
from tests.deploy.compose import bare_environment, compose_command, dot_env
from tests.deploy.engine.docker import docker, inspect, output_of
from tests.manual.pages import blocks

WORKER_MIB = 2048


class Machine:
    def __init__(self, folder, project, variables):
        self.folder, self.project = folder, project
        self._address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self._address}"
        self._variables = {"COMPOSE_PROJECT_NAME": project, "GRADSERVE_PUBLISH": self._address}
        self._volumes = set()
        self.set(**variables)

    def set(self, **variables):
        self._variables |= variables
        (self.folder / ".env").write_text(dot_env(self._variables))

    def compose(self, *arguments):
        if arguments[0] in ("up", "down"):
            self._note_volumes()
        return output_of(*compose_command(), *arguments, cwd=self.folder, env=bare_environment())

    def build(self):
        """Only to save time: without BuildKit, `up --build` starts on the worker's image when the service's is done."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(self.compose, "build"), ["service", "worker"]))

    def exec(self, service, *command):
        return self.compose("exec", "-T", service, *command)

    def commands_in(self, page, containing):
        """The one block of code on that page with these words, with this project's names and port."""
        (code,) = (block.code for block in blocks((self.folder / page).read_text()) if containing in block.code)
        for default, ours in [
            ("127.0.0.1:8000", self._address),
            ("localhost:8000", self._address),
            ("gradserve_$name", f"{self.project}_$name"),
            ("gradserve-service", f"{self.project}-service"),
        ]:
            code = code.replace(default, ours)
        return code

    def shell(self, script, **variables):
        """There `docker compose` works even where Compose is a program of its own, and not Docker's plug-in."""
        compose = f'command {shlex.join(compose_command())} "${{@:2}}"'
        prelude = f'docker() {{ if [[ $1 == compose ]]; then {compose}; else command docker "$@"; fi; }}\n'
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = bare_environment() | {"PATH": path} | variables
        return output_of("bash", "-euo", "pipefail", "-c", prelude + script, cwd=self.folder, env=environment)

    def first_key(self):
        return self.exec("service", "cut", "-d:", "-f2", "/secrets/keys/first")

    def redis_password(self):
        return self.exec("service", "cat", "/secrets/redis/password")

    def client(self, key=None):
        return gradserve.Client(self.url, key or self.first_key())

    def get(self, path, key):
        return httpx.get(self.url + path, headers={"Authorization": f"Bearer {key}"}, timeout=60, trust_env=False)

    def container(self, service):
        return f"{self.project}-{service}-1"

    def address_of(self, service):
        (network,) = inspect(self.container(service))["NetworkSettings"]["Networks"].values()
        return network["IPAddress"]

    def life_of(self, service):
        """When the container last started."""
        return datetime.fromisoformat(inspect(self.container(service))["State"]["StartedAt"])

    def events(self, service):
        lines = self.compose("logs", "--no-log-prefix", service).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    def remove(self):
        """All but its images."""
        print(self.compose("logs", "--tail", "40"))  # shown if a test fails
        self.compose("down", "--volumes", "--timeout", "0")
        if self._volumes:
            docker("volume", "rm", "--force", *self._volumes)

    def _note_volumes(self):
        """Compose forgets an anonymous volume once its container is gone."""
        for container in docker("ps", "-aq", "--filter", f"label=com.docker.compose.project={self.project}").split():
            self._volumes.update(mount["Name"] for mount in inspect(container)["Mounts"] if mount["Type"] == "volume")
