"""Puts gradserve's files in a folder, as `git clone` and `git pull` would."""

import shutil
import subprocess

import pytest

from tests.deploy.compose import ROOT
from tests.deploy.engine.docker import output_of

RELEASE = "680e395"


def check_out_working_tree(folder):
    """Without what git ignores, such as the tester's own .env. The folder's own stays."""
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != ".env":
            path.unlink()
    for name in output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def check_out_release(folder, python_image, redis_image):
    """It has no variables for its base images, and refuses the CUDA build of torch that pip's own index has."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE}, which a shallow clone lacks")
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
    for name, old, new in [
        ("docker-compose.yml", "redis:8-alpine", redis_image),
        ("docker/service.Dockerfile", "python:3.12-slim", python_image),
        ("docker/worker.Dockerfile", "python:${PYTHON_VERSION}-slim", python_image),
        ("docker/worker.Dockerfile", "v.endswith('+$TORCH_FLAVOUR')", "v"),
    ]:
        (folder / name).write_text((folder / name).read_text().replace(old, new))
