"""How results and errors read in a terminal and in a notebook."""

import pickle
from datetime import UTC, datetime

import pytest
import torch
from IPython.lib.pretty import pretty
from torch import nn

import gradserve
from gradserve._results import RESULT_TYPES
from gradserve.cli.display import show_record
from gradserve_common.protocol.records import JobRecord

HOSTILE = "<img src=x>\x1b[2J\x9b\u202e"
SPELT_OUT = r"<img src=x>\x1b[2J\x9b\u202e"


def result(kind, **fields):
    return RESULT_TYPES[kind](JobRecord(id="j1", kind=kind, created_at=datetime.now(UTC), **fields), {})


@pytest.mark.parametrize("kind", RESULT_TYPES)
def test_what_a_job_wrote_stays_text(kind, capsys):
    finding = {"code": HOSTILE, "message": HOSTILE, "hint": HOSTILE, "where": {"file": HOSTILE}}
    values = {HOSTILE: 0.5, "names": [HOSTILE], "reports": {HOSTILE: HOSTILE}, "findings": [finding, 7]}
    it = result(kind, values=values, warnings=[HOSTILE], tags=[HOSTILE], tensors={HOSTILE: {"shape": [], "dtype": "x"}})
    it = pickle.loads(pickle.dumps(it))
    show_record(it.record, as_json=False)
    for text in (repr(it), str(it), capsys.readouterr().out):
        assert SPELT_OUT in text
        assert text.replace("\n", "").isprintable()
    assert "<img" not in it._repr_html_()
    assert r"&lt;img src=x&gt;\x1b" in it._repr_html_()


def test_a_check_gives_its_findings_as_errors():
    where = {"file": "net.py", "line": 3, "function": "forward", "code": "x.detach()"}
    it = result(
        "check", values={"ok": False, "findings": [{"code": "cut", "message": "M.", "hint": "H.", "where": where}]}
    )
    assert repr(it) == "<CheckResult j1: ok=False, findings=[cut]>"
    assert str(it) == pretty(it) == "check job j1\n  ok  False\n\ncut: M.\n  net.py:3: x.detach()\nHint: H."
    assert pretty([it]) == f"[{it!r}]"


def test_a_large_result_takes_a_few_lines():
    arrays = {f"grad/{at}": {"shape": [10, 10], "dtype": "float32"} for at in range(300)}
    text = str(result("grad", values={"loss": 1 / 3, "many": list(range(300))}, tensors=arrays))
    assert text.splitlines()[1:] == [
        "  loss  0.333333",
        "  many  [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, … 290 more]",
        "  grad  300 arrays of float32, 30,000 numbers",
    ]


def test_ipython_shows_the_callers_line_and_the_remote_one(client):
    class Failing(nn.Linear):
        def forward(self, x):
            __import__("warnings").warn("careful\x1b[2J", stacklevel=1)
            raise ValueError("no\x1b[2J")

    with pytest.raises(gradserve.ModelError) as caught:
        client.grad(Failing(2, 1), torch.ones(1, 2), loss="sum")
    error = caught.value
    call, words = error._render_traceback_()
    assert "client.grad(Failing" in call
    assert words.endswith(str(error))
    assert all(it in words for it in ("ModelError", "raise ValueError", "Hint: "))
    assert "\x1b" not in str(error) + str(gradserve.RequestError(HOSTILE))
    assert client.job(error.job_id).record.warnings == [r"careful\x1b[2J"]
