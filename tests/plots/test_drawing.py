"""The schema, and what is drawn from it."""

import io
import json
import math
import subprocess
import sys
import xml.etree.ElementTree as ET
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradserve_common.plots.drawing import draw
from gradserve_common.plots.figure import figure_of
from gradserve_common.protocol.plots import MAX_POINTS, read_plot, thinned
from gradserve_common.store.queue.views import to_record
from gradserve_common.wire import tensors
from gradserve_common.wire.gradient_flow import gradient_flow

pytestmark = pytest.mark.filterwarnings("error")


def text(y=(1, 2), version=1, series=None, **fields):
    panel = {"title": "t", "x_label": "x", "y_label": "y", "series": series or [{"y": y}]} | fields
    return json.dumps({"version": version, "panels": [panel]})


@pytest.mark.parametrize(
    "bad",
    [
        None,
        "{",
        text(version=3),
        text([]),
        text([math.nan]),
        text([1] * (MAX_POINTS + 1)),
        text(title="t" * 81),
        text(names=["one"]),
        text(series=[{"x": [1], "y": [1, 2]}]),
        text(series=[{"y": [1]}] * 9),
        text(padding=" " * 2**21),
    ],
    ids=range(11),
)
def test_what_is_out_of_bounds_is_no_plot(bad):
    assert read_plot(text())
    assert read_plot(bad) is None


def test_labels_stay_text():
    labels = ["<script>alert(1)</script>", r"$\frac{$", "--> & ]]>", "_under", "層", "\x1b[2J\x00\u202e"]
    series = [{"label": it, "y": [1] * len(labels)} for it in labels]
    root = ET.fromstring(draw(read_plot(text(series=series, names=labels, title=labels[1])), "svg"))
    shown = [it.text for it in root.iter("{http://www.w3.org/2000/svg}text")]
    assert all(shown.count(it) >= 2 for it in [*labels[:-1], r"\x1b[2J\x00\u202e"])
    assert not {it.tag.partition("}")[2] for it in root.iter()} & {"script", "a", "image", "foreignObject"}
    assert all(value.startswith("#") for it in root.iter() for key, value in it.items() if key.endswith("href"))


@pytest.mark.parametrize(
    ("y", "asked", "chosen"),
    [
        ([1, 2, -3], "auto", "linear"),
        ([1e-6, 1e-3, 1], "auto", "log"),
        ([1e-6, -1e-3, 1], "auto", "symlog"),
        ([0, 1e-30, 1], "log", "log"),
        ([0, 0], "log", "linear"),
    ],
)
def test_the_scale_suits_the_values_and_shows_them_all(y, asked, chosen):
    (axes,) = figure_of(read_plot(text(y, y_scale=asked))).axes
    low, high = axes.get_ylim()
    assert axes.get_yscale() == chosen
    assert all(low < it < high for it in y if it or chosen != "log")
    assert any(it.get_label() == "exactly 0" for it in axes.lines) == (chosen == "log" and 0 in y)


FLOATS = st.floats(allow_nan=False, allow_infinity=False)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(FLOATS, FLOATS), min_size=1, max_size=4),
    st.sampled_from(["line", "area", "stems"]),
    st.sampled_from(["linear", "log", "auto"]),
    st.none() | FLOATS,
)
@pytest.mark.filterwarnings("ignore")
def test_any_valid_plot_is_drawn(points, style, scale, floor):
    x, y = zip(*points, strict=True)
    plot = read_plot(text(series=[{"x": x, "y": y, "style": style}], y_scale=scale, y_min=floor))
    assert ET.fromstring(draw(plot, "svg")).tag.endswith("svg")


def test_threads_draw_what_one_does():
    plots = [read_plot(text([1, it], title=f"${it}$")) for it in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(draw, plots, ["svg"] * 3)) == [draw(it, "svg") for it in plots]


def test_matplotlib_comes_at_the_first_plot_and_needs_no_home_or_temporary_folder():
    script = f"""
import sys, tempfile
import gradserve_service.app
from gradserve_common.plots.drawing import draw
from gradserve_common.protocol.plots import read_plot
assert "matplotlib" not in sys.modules
tempfile.tempdir = "/dev/null/tmp"
print(draw(read_plot({text()!r}), "svg").decode())
"""
    done = subprocess.run([sys.executable, "-c", script], env={"HOME": "/dev/null"}, capture_output=True, text=True)
    assert "</svg>" in done.stdout, done.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_gradient_that_vanishes_or_explodes_keeps_its_norm(dtype):
    sizes = [1e-30, 1e-20, 1, 1e30, 0]
    (panel,) = gradient_flow({"grad": {f"{at}.w": torch.full([4], it, dtype=dtype) for at, it in enumerate(sizes)}})
    assert panel.series[0].y == pytest.approx([2 * it for it in sizes], rel=0.01, abs=0)


def test_more_than_a_plot_holds_is_summed_up():
    (panel,) = gradient_flow({"grad": {f"{'n' * 99}{at}.w": torch.ones(1) for at in range(MAX_POINTS + 1)}})
    assert panel.series[0].y == pytest.approx([2**0.5] * (MAX_POINTS // 2) + [1])
    kept = thinned(range(5000))
    assert (len(set(kept)), kept[0], kept[-1]) == (MAX_POINTS, 0, 4999)


def test_what_was_stored_without_a_plot_opens():
    view = ["1", '{"id": "j", "kind": "grad"}', "succeeded", 1, "1", "2", "3", None, '{"result_bytes": 8}', "cpu", 1]
    assert to_record(view).has_plot is False
    tensors.write({"a": 1}, file := io.BytesIO())
    assert tensors.decode_with_plot(bytearray(file.getvalue())) == ({"a": 1}, None)
