"""What a job says that its plot shows. It is JSON in the result's metadata, and the same for every kind.

A sandbox writes it, so every size is bounded, and it has no way to name a file, a link, a font or a colour.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator

from gradserve_common.protocol.text import plain

T = TypeVar("T")

PLOT_KEY = "gradserve.plot"
MAX_PANELS, MAX_SERIES, MAX_POINTS, MAX_LABEL_CHARACTERS = 4, 8, 1024, 80
MAX_TEXTS, MAX_TOKENS, MAX_TOKEN_CHARACTERS = 8, 64, 24
MAX_SURFACE_POINTS = 101
MAX_PLOT_CHARACTERS = 2**21
WHICH_HAVE_PLOTS = (
    "Gradients, spectra, traces, solves, scores and landscapes have one, as does a model with a DEQ inside; "
    "a record's `has_plot` tells."
)

Label = Annotated[str, Field(max_length=MAX_LABEL_CHARACTERS)]
Numbers = Annotated[list[FiniteFloat], Field(max_length=MAX_POINTS)]


class Series(BaseModel):
    label: Label = ""
    style: Literal["line", "area", "stems"] = "line"
    x: Numbers | None = Field(default=None, description="By default 1, 2, 3, …")
    y: Annotated[Numbers, Field(min_length=1)]


class Level(BaseModel):
    """A line across a panel, such as a tolerance."""

    label: Label
    y: FiniteFloat


class Text(BaseModel):
    """A sample's tokens, each with its score."""

    tokens: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(max_length=MAX_TOKENS)
    scores: list[FiniteFloat]
    words: list[Label] | None = Field(default=None, description="To show in place of the tokens' numbers.")

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if any(along is not None and len(along) != len(self.tokens) for along in (self.scores, self.words)):
            raise ValueError("tokens, scores and words differ in length")
        return self


class Surface(BaseModel):
    """Heights over a square grid, drawn as contours under the series. `heights[i][j]` is at x = at[i], y = at[j]."""

    label: Label
    at: list[FiniteFloat] = Field(min_length=2, max_length=MAX_SURFACE_POINTS)
    heights: list[list[FiniteFloat | None]]

    @model_validator(mode="after")
    def _is_a_grid(self) -> Self:
        if {len(self.heights), *map(len, self.heights)} != {len(self.at)} or self.at != sorted(set(self.at)):
            raise ValueError("the heights are not those of a square grid")
        return self


class Panel(BaseModel):
    title: Label
    x_label: Label
    y_label: Label
    y_scale: Literal["linear", "log", "auto"] = "auto"
    y_min: FiniteFloat | None = Field(default=None, description="What lies below is out of view.")
    names: list[Label] | None = Field(default=None, max_length=MAX_POINTS, description="Of x = 1, 2, 3, …")
    series: list[Series] = Field(min_length=1, max_length=MAX_SERIES)
    level: Level | None = None
    surface: Surface | None = None
    texts: list[Text] | None = Field(default=None, max_length=MAX_TEXTS, description="Shown in place of the series.")

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        for series in self.series:
            if (along := self.names if series.x is None else series.x) is not None and len(along) != len(series.y):
                raise ValueError("x, y and names differ in length")
        return self


class PlotData(BaseModel):
    version: Literal[1, 2]  # the second is for a plot with a surface
    panels: list[Panel] = Field(min_length=1, max_length=MAX_PANELS)


def write_plot(panels: Sequence[Panel]) -> str | None:
    if not panels:
        return None
    plot = PlotData(version=2 if any(panel.surface for panel in panels) else 1, panels=list(panels[:MAX_PANELS]))
    return plot.model_dump_json(exclude_none=True)


def read_plot(text: object) -> PlotData | None:
    """None unless it is a plot, of a version that we know."""
    if not isinstance(text, str) or len(text) > MAX_PLOT_CHARACTERS:
        return None
    try:
        return PlotData.model_validate_json(text)
    except ValidationError:
        return None


def label(text: str, limit: int = MAX_LABEL_CHARACTERS) -> str:
    """On one line, and short enough. Names differ at both ends, so the middle goes."""
    if not text.isprintable():
        text = " ".join(plain(text).split())
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[limit // 2 + 1 - limit :]}"


def thinned(points: Sequence[T], most: int = MAX_POINTS) -> Sequence[T]:
    """As many as a series holds, evenly spaced from the first to the last."""
    if len(points) <= most:
        return points
    return [points[at * (len(points) - 1) // (most - 1)] for at in range(most)]
