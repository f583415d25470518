"""Finds Docker Compose, and asks it what it makes of our files. Neither needs an engine."""

import json
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@cache
def compose_command():
    """Docker's plug-in, or else a program on PATH. Debian's own is version 1, which cannot read our files."""
    commands = [[shutil.which("docker"), "compose"]]
    commands += [[shutil.which("docker-compose", path=folder)] for folder in os.get_exec_path()]
    for command in commands:
        if command[0] is not None:
            version = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
            if version.returncode == 0 and not version.stdout.startswith("1."):
                return command
    pytest.skip("needs Docker Compose 2.17 or later: docker-compose is on conda-forge")


def dot_env(variables):
    return "".join(f"{name}='{value}'\n" for name, value in variables.items())


def bare_environment():
    """Compose would prefer the tester's own AWS_* and COMPOSE_* variables to those of a test's .env."""
    return {name: value for name, value in os.environ.items() if name in ("PATH", "HOME") or name.startswith("DOCKER_")}


def config(*variants, **variables):
    """What compose makes of these files and this .env. The variant "" is docker-compose.yml."""
    files = [f"--file=docker-compose.{variant}.yml" if variant else "--file=docker-compose.yml" for variant in variants]
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(dot_env(variables))
        file.flush()
        done = subprocess.run(
            [*compose_command(), "--env-file", file.name, *files, "config", "--format", "json"],
            cwd=ROOT,
            env=bare_environment(),
            capture_output=True,
            text=True,
        )
    if done.returncode or done.stderr:
        raise ValueError(done.stderr)
    return json.loads(done.stdout.replace("$$", "$"))
