"""Runs a page's blocks as one program, against the tests' own service."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradserve
from tests.manual.pages import ROOT, blocks, script

DEFAULT_ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1):8000")
ELSEWHERE = re.compile(r"\w+://(?!localhost:8000|127\.0\.0\.1:8000)|--url|\b(?:docker|pip|git|huggingface_hub)\b")
# The tests' service stands in for one that a page starts, so that command only has its options parsed.
SHELL_PRELUDE = """
gradserve() {
    case $1 in
        serve | api | worker) command gradserve "$@" --help >/dev/null ;;
        *) command gradserve "$@" ;;
    esac
}
curl() { command curl --fail-with-body --silent --show-error --connect-to "::${GRADSERVE_URL#http://}" "$@"; }
"""


@pytest.fixture
def run_page(client, tmp_path, monkeypatch):
    def run_in_shell(code):
        earlier = {job.id for job in client.jobs()}
        subprocess.run(["bash", "-euo", "pipefail", "-c", SHELL_PRELUDE + code], stdin=subprocess.DEVNULL, check=True)
        assert [job.error for job in client.jobs() if job.id not in earlier and job.error] == []  # curl gets 200 anyway

    def run(name, text):
        code = "".join(block.code for block in blocks(text) if block.runs)
        assert not ELSEWHERE.search(code), "This page would reach beyond the tests' service."
        path = tmp_path / f"{name}_page.py"
        path.write_text(DEFAULT_ADDRESS.sub(client.url.removeprefix("http://"), script(text)))
        torch.manual_seed(0)
        return runpy.run_path(str(path), {"run_in_shell": run_in_shell}, "__main__")

    blocking, awaited = gradserve.Client, gradserve.AsyncClient
    monkeypatch.setattr(gradserve, "local", lambda **_: blocking(client.url))
    monkeypatch.setattr(gradserve, "Client", lambda url=None, api_key=None, **rest: blocking(client.url, **rest))
    monkeypatch.setattr(gradserve, "AsyncClient", lambda url=None, api_key=None, **rest: awaited(client.url, **rest))
    monkeypatch.setenv("GRADSERVE_URL", client.url)
    monkeypatch.setenv("GRADSERVE_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return run
