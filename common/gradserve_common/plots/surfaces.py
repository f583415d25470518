"""A panel of contours, with its series drawn over them."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm
from matplotlib.ticker import FuncFormatter

from gradserve_common.plots.layouts import Layout
from gradserve_common.plots.scales import bounded
from gradserve_common.protocol.plots import Panel, Surface

LEVELS = 20
WIDE_RANGE = 20  # past this ratio, even steps would show the basin as one colour
MARK_COLOUR = "#d55e00"


def draw_surface(axes: Axes, panel: Panel, surface: Surface, layout: Layout) -> None:
    at, heights = bounded(surface.at), np.ma.masked_invalid(bounded(np.array(surface.heights, dtype=float)).T)
    if heights.count() and (np.diff(at) > 0).all():
        levels = _levels(float(heights.min()), float(heights.max()))
        filled = axes.contourf(at, at, heights, levels=levels, cmap="viridis", norm=BoundaryNorm(levels, 256))
        is_below = layout.surface_height > layout.width
        side, ticks = ("bottom", levels[::10]) if is_below else ("right", levels[::4])
        bar = axes.figure.colorbar(filled, ax=axes, location=side, label=layout.wrapped(surface.label), ticks=ticks)
        bar.long_axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
        bar.minorticks_off()
    for series in panel.series:
        y = bounded(series.y)
        x = np.arange(1.0, len(y) + 1) if series.x is None else bounded(series.x)
        axes.plot(x, y, "o-", color=MARK_COLOUR, mec="white", ms=5, lw=1.4)
        axes.plot(x[-1], y[-1], "*", color=MARK_COLOUR, mec="white", ms=14)
    axes.set(
        title=layout.wrapped(panel.title), xlabel=layout.wrapped(panel.x_label), ylabel=layout.wrapped(panel.y_label)
    )
    axes.set_box_aspect(1)


def _levels(low: float, high: float) -> list[float]:
    high = max(high, low + (1e-9 * abs(low) or 1e-100))  # a flat surface needs a range too
    is_wide = low > 0 and high > WIDE_RANGE * low
    levels: list[float] = (np.geomspace if is_wide else np.linspace)(low, high, LEVELS + 1).tolist()
    return levels
