"""The `docker` command."""

import json
import os
import shutil
import subprocess


def has_engine():
    return bool(shutil.which("docker")) and subprocess.run(["docker", "info"], capture_output=True).returncode == 0


def output_of(*command, **options):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout.strip()


def docker(*arguments):
    return output_of("docker", *arguments)


def inspect(name):
    return json.loads(docker("inspect", name))[0]


def new_name():
    return f"gradserve-check-{os.urandom(4).hex()}"


def remove_images(prefix):
    if names := docker("images", "--format", "{{.Repository}}", f"{prefix}-*").split():
        docker("rmi", *names)
