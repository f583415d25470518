"""Plots in the SDK. They are drawn here from what came with the result, so they need no service."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Protocol

from gradserve.errors import RequestError
from gradserve_common.plots.drawing import FORMATS, draw
from gradserve_common.protocol.plots import PlotData, label


class Tokenizer(Protocol):
    """As Hugging Face's are, and tiktoken's."""

    def decode(self, tokens: list[int], /) -> str: ...


class Plot:
    """A job's plot, as `Result.plot` gives it. It shows itself in a notebook.

    Args:
        data: The numbers behind it.

    Examples:
        >>> client.density(model, data, loss="mse").plot()
    """

    def __init__(self, data: PlotData) -> None:
        require_matplotlib()
        self._data = data

    def save(self, path: str | PathLike[str]) -> None:
        """Write it to a file.

        Args:
            path: Its suffix chooses SVG, PNG or PDF.

        Examples:
            >>> result.plot().save("density.pdf")
        """
        Path(path).write_bytes(draw(self._data, format_of(Path(path))))

    def __repr__(self) -> str:
        return f"<Plot: {'; '.join(label(panel.title) for panel in self._data.panels)}>"

    def _repr_svg_(self) -> str:
        return draw(self._data, "svg").decode()


def with_words(plot: PlotData, tokenizer: Tokenizer) -> PlotData:
    plot = plot.model_copy(deep=True)
    for text in (text for panel in plot.panels for text in panel.texts or ()):
        text.words = _words(text.tokens, tokenizer)
    return plot


def _words(tokens: list[int], tokenizer: Tokenizer) -> list[str]:
    """Each is what it adds to the token before it, since alone it may lose its space."""
    words = []
    for at, token in enumerate(tokens):
        before, both = tokenizer.decode(tokens[max(0, at - 1) : at]), tokenizer.decode(tokens[max(0, at - 1) : at + 1])
        words.append(both[len(before) :] if both.startswith(before) else tokenizer.decode([token]))
    return words


def format_of(path: Path) -> str:
    if (suffix := path.suffix.lower().removeprefix(".")) not in FORMATS:
        raise RequestError(f"A plot cannot be saved as {path.name!r}. End the name in .svg, .png or .pdf.")
    return suffix


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise RequestError("Drawing a plot here needs matplotlib. Install it with `pip install 'gradserve[plot]'`.")
