"""Lays out a plot's panels. It knows nothing of the kinds of job."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gradserve_common.plots import surfaces, texts
from gradserve_common.plots.layouts import LAYOUTS, Layout
from gradserve_common.plots.scales import bounded, set_y_scale
from gradserve_common.protocol.plots import Panel, PlotData, Series, label

MOST_MARKERS, NAME_CHARACTERS = 80, 36
# Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999"
ZERO_COLOUR = "#d55e00"


def figure_of(plot: PlotData, layout: Layout = LAYOUTS["wide"]) -> Figure:
    heights = [_inches_of(panel, layout) for panel in plot.panels]
    figure = Figure(figsize=(layout.width, sum(heights)), layout="constrained")
    ratios = [
        height if panel.texts or panel.surface else layout.height
        for panel, height in zip(plot.panels, heights, strict=True)
    ]
    for axes, panel in zip(
        figure.subplots(len(ratios), squeeze=False, height_ratios=ratios)[:, 0], plot.panels, strict=True
    ):
        if panel.texts:
            texts.draw_texts(axes, panel, layout)
        elif panel.surface:
            surfaces.draw_surface(axes, panel, panel.surface, layout)
        else:
            _draw_panel(axes, panel, layout)
    return figure


def _inches_of(panel: Panel, layout: Layout) -> float:
    if panel.texts:
        return texts.inches_of(panel, layout)
    if panel.surface:
        return layout.surface_height
    names = _named_ticks(panel.names or [], layout)
    return layout.height + (max(map(len, names.values())) * layout.slanted_inches if _is_crowded(names, layout) else 0)


def _draw_panel(axes: Axes, panel: Panel, layout: Layout) -> None:
    set_y_scale(axes, panel)
    for series, colour in zip(panel.series, COLOURS, strict=False):
        _draw_series(axes, series, colour)
    if panel.level is not None:
        axes.axhline(
            float(bounded(panel.level.y)), color="#666666", linestyle="--", lw=1, label=label(panel.level.label)
        )
    if panel.names:
        names = _named_ticks(panel.names, layout)
        slanted = {"rotation": layout.slant, "ha": "right", "rotation_mode": "anchor", "size": layout.slanted_size}
        slant = slanted if _is_crowded(names, layout) else {}
        axes.set_xticks(list(names), list(names.values()), **slant)  # type: ignore[arg-type]
    elif all(x % 1 == 0 for series in panel.series for x in series.x or ()):
        axes.xaxis.set_major_locator(
            MaxNLocator(min(10, layout.tick_characters // 6), integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
        )
    if all(series.x is None for series in panel.series):
        count = max(len(series.y) for series in panel.series)
        axes.set_xlim(0.5 - count / 100, count + 0.5 + count / 100)
    axes.set(
        title=layout.wrapped(panel.title), xlabel=layout.wrapped(panel.x_label), ylabel=layout.wrapped(panel.y_label)
    )
    axes.grid(axis="y")
    entries = {str(line.get_label()): line for line in axes.lines if not str(line.get_label()).startswith("_child")}
    if entries := {name: line for name, line in entries.items() if name}:
        axes.legend(
            entries.values(), [layout.wrapped(label(name, 2 * NAME_CHARACTERS)) for name in entries], loc="best"
        )


def _draw_series(axes: Axes, series: Series, colour: str) -> None:
    y = bounded(series.y)
    x = np.arange(1.0, len(y) + 1) if series.x is None else bounded(series.x)
    is_log, few = axes.get_yscale() == "log", len(y) <= MOST_MARKERS
    base = axes.get_ylim()[0] if is_log else 0
    if series.style == "area":
        y = np.maximum(y, base / 2) if is_log else y
        axes.fill_between(x, base, y, color=colour, alpha=0.2, lw=0)
    elif is_log and (zeros := y == 0).any():  # a log axis has no place for them, so they sit on its edge
        edge = np.full(zeros.sum(), base)
        axes.plot(
            x[zeros], edge, "x", color=ZERO_COLOUR, ms=7 if few else 4, clip_on=False, zorder=3, label="exactly 0"
        )
        y = np.where(zeros, np.nan, y)
    if series.style == "stems":
        axes.vlines(x, base, y, color=colour, lw=1.5 if few else 0.6)
    line = {"line": "o-", "area": "-", "stems": "o"}[series.style]
    axes.plot(x, y, line, color=colour, lw=1.4 if few else 1, ms=4.5 if few else 1.8, label=label(series.label))
    if not is_log and (series.style == "stems" or (y < 0).any()):
        axes.axhline(0, color="#666666", lw=0.8)


def _named_ticks(names: list[str], layout: Layout) -> dict[int, str]:
    """Evenly spaced, from the first to the last."""
    step = math.ceil(len(names) / layout.most_names) or 1
    places = np.linspace(1, len(names), math.ceil(len(names) / step)).round()
    return {at: label(names[at - 1], NAME_CHARACTERS) for at in map(int, places)}


def _is_crowded(names: dict[int, str], layout: Layout) -> bool:
    return any((len(name) + 2) * len(names) > layout.tick_characters for name in names.values())
