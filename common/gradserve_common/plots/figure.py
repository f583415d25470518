"""Lays out a plot's panels. It knows nothing of the kinds of job."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gradserve_common.plots import surfaces, texts
from gradserve_common.plots.scales import bounded, set_y_scale
from gradserve_common.protocol.plots import Panel, PlotData, Series, label

WIDTH, HEIGHT = 8.0, 3.5  # of a panel, in inches
MOST_NAMES, MOST_MARKERS, NAME_CHARACTERS = 36, 80, 36
CHARACTERS_ACROSS, CHARACTER_INCHES = 85, 0.052
# Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999"
ZERO_COLOUR = "#d55e00"


def figure_of(plot: PlotData) -> Figure:
    heights = [_inches_of(panel) for panel in plot.panels]
    figure = Figure(figsize=(WIDTH, sum(heights)), layout="constrained")
    ratios = [
        height if panel.texts or panel.surface else HEIGHT for panel, height in zip(plot.panels, heights, strict=True)
    ]
    for axes, panel in zip(
        figure.subplots(len(ratios), squeeze=False, height_ratios=ratios)[:, 0], plot.panels, strict=True
    ):
        if panel.texts:
            texts.draw_texts(axes, panel)
        elif panel.surface:
            surfaces.draw_surface(axes, panel, panel.surface)
        else:
            _draw_panel(axes, panel, _named_ticks(panel.names or []))
    return figure


def _inches_of(panel: Panel) -> float:
    if panel.texts:
        return texts.inches_of(panel)
    if panel.surface:
        return surfaces.INCHES
    names = _named_ticks(panel.names or [])
    return HEIGHT + (max(map(len, names.values())) * CHARACTER_INCHES if _is_crowded(names) else 0)


def _draw_panel(axes: Axes, panel: Panel, names: dict[int, str]) -> None:
    set_y_scale(axes, panel)
    for series, colour in zip(panel.series, COLOURS, strict=False):
        _draw_series(axes, series, colour)
    if panel.level is not None:
        axes.axhline(
            float(bounded(panel.level.y)), color="#666666", linestyle="--", lw=1, label=label(panel.level.label)
        )
    if panel.names:
        slant = {"rotation": 55, "ha": "right", "rotation_mode": "anchor", "size": 8} if _is_crowded(names) else {}
        axes.set_xticks(list(names), list(names.values()), **slant)  # type: ignore[arg-type]
    elif all(x % 1 == 0 for series in panel.series for x in series.x or ()):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    if all(series.x is None for series in panel.series):
        count = max(len(series.y) for series in panel.series)
        axes.set_xlim(0.5 - count / 100, count + 0.5 + count / 100)
    axes.set(title=label(panel.title), xlabel=label(panel.x_label), ylabel=label(panel.y_label))
    axes.grid(axis="y")
    entries = {str(line.get_label()): line for line in axes.lines if not str(line.get_label()).startswith("_child")}
    if entries := {name: line for name, line in entries.items() if name}:
        axes.legend(entries.values(), [label(name, 2 * NAME_CHARACTERS) for name in entries], loc="best")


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


def _named_ticks(names: list[str]) -> dict[int, str]:
    """Evenly spaced, from the first to the last."""
    step = math.ceil(len(names) / MOST_NAMES) or 1
    places = np.linspace(1, len(names), math.ceil(len(names) / step)).round()
    return {at: label(names[at - 1], NAME_CHARACTERS) for at in map(int, places)}


def _is_crowded(names: dict[int, str]) -> bool:
    return any((len(name) + 2) * len(names) > CHARACTERS_ACROSS for name in names.values())
