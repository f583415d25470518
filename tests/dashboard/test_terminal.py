"""Logs as real libraries write them, and as a terminal leaves them."""

import io

import pytest
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from tqdm import tqdm

from gradserve_service.dashboard.terminal import SCREEN_LINES, as_displayed


def test_nested_bars_of_tqdm_leave_their_last_state():
    written = io.StringIO()
    options = {"file": written, "mininterval": 0, "colour": "green", "bar_format": "{desc} {n}/{total} {bar:3}"}
    for _ in tqdm(range(3), "epoch", ascii=" #", **options):
        for _ in tqdm(range(4), "batch", leave=False, **options):
            pass
    assert "\x1b[A" in written.getvalue()
    assert as_displayed(written.getvalue()).strip() == "epoch 3/3 ###"


def test_bars_of_rich_leave_their_last_state():
    written = io.StringIO()
    console = Console(file=written, force_terminal=True, force_interactive=True, _environ={"TERM": "xterm"})
    with Progress("[red]{task.description}", MofNCompleteColumn(), console=console, auto_refresh=False) as progress:
        for task in (progress.add_task("fit", total=2), progress.add_task("val", total=2)) * 2:
            progress.update(task, advance=1, refresh=True)
        console.print("see [link=file:///notes]the notes[/link]")
    assert as_displayed(written.getvalue()).splitlines() == ["see the notes", "fit 2/2", "val 2/2"]


@pytest.mark.parametrize(
    ("written", "left"),
    [
        ("one\r\ntwo\r\n", "one\ntwo\n"),
        ("step 9\b10", "step 10"),
        ("\x1b]0;a title\x07\x1b[1mbold\x1b(B\x1b[m", "bold"),
        ("so far\x1b[3", "so far"),
        ("a\x1b[K\nb\x1b[99A\rc", "c\nb"),
        (f"\x1b[{'9' * 5000}mtext", "text"),
        ("old\r" + "line\n" * 3 * SCREEN_LINES, "line\n" * 3 * SCREEN_LINES),
        ("\x1b\x07]x\x1b\\", "\x1b]x"),  # what is removed joins nothing into a new code
    ],
    ids=range(8),
)
def test_codes_act_or_vanish(written, left):
    assert as_displayed(written) == left
