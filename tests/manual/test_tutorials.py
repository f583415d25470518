"""Each tutorial runs, and shows what its text says that it shows."""

import re

import pytest

from tests.manual.pages import ROOT


@pytest.mark.pretrained
@pytest.mark.timeout(900)
def test_the_tutorial_finds_the_texts_behind_an_answer(run_page):
    page = (ROOT / "docs/tutorials/texts-behind-an-answer.md").read_text()
    found = run_page("texts", re.sub(r"<!-- not run: .*-->", "", page))
    ranked = [found["texts"][sample] for sample in found["order"]]
    assert "Vornia" in ranked[0]
    assert found["answer"] in ranked[0]
    assert "cheese" in ranked[-1]
