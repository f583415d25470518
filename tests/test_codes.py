"""The table of codes, the manual and the source agree."""

import re
from pathlib import Path

from gradserve import errors
from gradserve_common.protocol.codes import CODES, WARNING_CODES

ROOT = Path(__file__).parents[1]


def table(page, heading):
    """For each row of the section's table: the codes in its first cell, and its other cells."""
    section = (ROOT / "docs/reference" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")][2:]
    return [(re.findall(r"`(\w+)`", first), rest) for first, *rest in rows]


def test_the_manual_lists_each_failure_with_its_class_and_its_attempts():
    documented = {
        code: (exception.strip(" `"), "three attempts" in cause)
        for (code,), (exception, cause, _) in table("errors.md", "The codes")
    }
    assert documented == {code: (row.exception, row.retried) for code, row in CODES.items() if row.exception}


def test_the_manual_lists_each_refusal_with_its_status():
    documented = {}
    for codes, (cell, _) in table("http.md", "Refusals"):
        statuses = [int(status) for status in cell.split(",")]
        documented.update(zip(codes, statuses if len(statuses) > 1 else statuses * len(codes), strict=True))
    assert documented == {code: row.status for code, row in CODES.items() if row.status}


def test_the_manual_lists_each_warning():
    assert {code for codes, _ in table("errors.md", "Warnings") for code in codes} == WARNING_CODES


def test_the_sdk_raises_the_class_in_the_table():
    for code, row in CODES.items():
        error = errors.job_error("job", {"code": code, "message": ""})
        assert (type(error).__name__, error.code) == (row.exception or "JobError", code)


def test_the_source_uses_no_other_code():
    parts = ("client", "common", "curvature", "service", "worker")
    source = "".join(file.read_text() for part in parts for file in (ROOT / part).rglob("*.py"))
    assert {"dropout"} < set(re.findall(r'(?<!\.)\bwarn\(\s*"(\w+)"', source)) <= WARNING_CODES
    assert {"crashed"} < set(re.findall(r'\b(?:JobFailure|Refusal)\(\s*"(\w+)"', source)) <= {*CODES, "canceled"}
