"""Runs the code on each page of the manual, against the tests' own service."""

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
from tests.manual.pages import DATA, PAGES, PROGRAMS, ROOT, blocks, script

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


@pytest.mark.parametrize("page", [page for page in PAGES if script(page.read_text())], ids=lambda page: page.stem)
def test_a_page_runs(page, run_page):
    run_page(page.stem, page.read_text())


@pytest.mark.pretrained
@pytest.mark.timeout(900)
def test_the_tutorial_finds_the_texts_behind_an_answer(run_page):
    page = (ROOT / "docs/texts-behind-an-answer.md").read_text()
    found = run_page("texts", re.sub(r"<!-- not run: .*-->", "", page))
    ranked = [found["texts"][sample] for sample in found["order"]]
    assert "Vornia" in ranked[0]
    assert found["answer"] in ranked[0]
    assert "cheese" in ranked[-1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_block_escapes_by_its_fence(page):
    text = page.read_text()
    assert len(re.findall(r"^ *(?:```|~~~)", text, re.MULTILINE)) == 2 * len(blocks(text))
    assert {block.language for block in blocks(text)} <= PROGRAMS | DATA


def test_blocks_run_in_order_and_a_marked_one_does_not(run_page):
    page = (
        "```python\nopen('a', 'x').close()\n```\n```sh\nmv a b\n```\n"
        "<!-- not run: it fails -->\n```python\n1 / 0\n```\n```python\nimport os\nfound = os.listdir()\n```"
    )
    assert "b" in run_page("ordered", page)["found"]


@pytest.mark.parametrize(
    ("block", "error"),
    [
        ("python\n1 / 0", ZeroDivisionError),
        ("sh\nfalse | true", subprocess.CalledProcessError),
        ("sh\ncurl localhost:8000/v1/jobs/none", subprocess.CalledProcessError),
    ],
)
def test_a_bad_block_fails_its_page_at_its_line(block, error, run_page):
    with pytest.raises(error) as caught:
        run_page("bad", f"# Title\n\n```{block}\n```\n")
    assert [entry.lineno + 1 for entry in caught.traceback if str(entry.path).endswith("bad_page.py")] == [4]


@pytest.mark.parametrize("code", ["echo s3://bucket", "true\necho docker", "echo --url"])
def test_a_page_that_names_another_place_is_not_run(code, run_page):
    with pytest.raises(AssertionError, match="beyond the tests' service"):
        run_page("far", f"```sh\n{code}\n```")
