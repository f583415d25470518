"""Lays out texts whose tokens are coloured by their scores."""

from collections.abc import Iterator
from typing import NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from gradserve_common.plots.layouts import Layout
from gradserve_common.plots.scales import bounded
from gradserve_common.protocol.plots import MAX_TOKEN_CHARACTERS, Panel, label

LINE_INCHES, FONT = 0.21, {"family": "monospace", "size": 8.5, "va": "center", "in_layout": False}
DEEPEST = 0.3  # of the colour map, on either side of white, so that black stays legible


class _Cell(NamedTuple):
    column: int
    line: int
    token: str
    score: float


def inches_of(panel: Panel, layout: Layout) -> float:
    around = 0.75 if layout.text_margin else 1.3  # the title and the key, which take more lines when narrow
    return around + LINE_INCHES * sum(cells[-1].line + 1.3 if cells else 1.3 for cells in _laid_out(panel, layout))


def draw_texts(axes: Axes, panel: Panel, layout: Layout) -> None:
    """Each text stands after its name and its point in the panel's first series."""
    texts, boxes, top = list(_laid_out(panel, layout)), [], 0.0
    for cells, name, total in zip(texts, panel.names or (), panel.series[0].y, strict=False):
        axes.text(0, top, f"{label(name, 8):>8} {total:+.3g}", FONT, color="#555555")
        for column, line, token, _ in cells:
            left, right, middle = column, column + len(token), top + line
            boxes.append([(left, middle - 0.45), (right, middle - 0.45), (right, middle + 0.45), (left, middle + 0.45)])
            axes.text(right - len(token.lstrip()), middle, token.strip(), FONT)  # SVG drops leading spaces
        top += (cells[-1].line if cells else 0) + 1.3
    scores = bounded([cell.score for cells in texts for cell in cells])
    largest = float(abs(scores).max(initial=0))
    colours = colormaps["RdBu"](0.5 + DEEPEST * scores / (largest or 1))
    axes.add_collection(PolyCollection(boxes, facecolors=colours, linewidths=0))
    axes.set(
        title=layout.wrapped(panel.title), xlim=(0, layout.text_columns), ylim=(top - 0.6, -0.7), xticks=[], yticks=[]
    )
    axes.set_xlabel(
        layout.wrapped(f"Blue tokens help and red ones harm. The deepest colour is a score of {largest:.3g}.")
    )
    axes.spines[:].set_visible(False)


def _laid_out(panel: Panel, layout: Layout) -> Iterator[list[_Cell]]:
    for text in panel.texts or ():
        cells, column, line = [], layout.text_margin, 0 if layout.text_margin else 1
        for token, score in zip(text.words or [f" {token}" for token in text.tokens], text.scores, strict=True):
            token = label(token.replace("\n", "↵"), MAX_TOKEN_CHARACTERS)
            if column + len(token) > layout.text_columns:
                column, line = layout.text_margin, line + 1
            cells.append(_Cell(column, line, token, score))
            column += len(token)
        yield cells
