"""Runs the code on each page of the manual, against the tests' own service."""

import re
import subprocess

import pytest

from tests.manual.pages import DATA, PAGES, PROGRAMS, blocks, script

GUIDES = [page for page in PAGES if page.parent.name != "tutorials" and script(page.read_text())]


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: f"{page.parent.name}-{page.stem}")
def test_a_page_runs(page, run_page):
    run_page(page.stem, page.read_text())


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
