"""Plots in the SDK. They are drawn here from what came with the result, so they need no service."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from gradserve.errors import RequestError
from gradserve_common.plots.drawing import FORMATS, draw
from gradserve_common.protocol.plots import PlotData, label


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


def format_of(path: Path) -> str:
    if (suffix := path.suffix.lower().removeprefix(".")) not in FORMATS:
        raise RequestError(f"A plot cannot be saved as {path.name!r}. End the name in .svg, .png or .pdf.")
    return suffix


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise RequestError("Drawing a plot here needs matplotlib. Install it with `pip install 'gradserve[plot]'`.")
