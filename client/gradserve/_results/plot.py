"""Plots in the SDK. They are drawn here from what came with the result, so they need no service."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from urllib.parse import quote

from gradserve._transport.api import Api, Flow
from gradserve.errors import RequestError
from gradserve_common.plots.drawing import FORMATS, draw
from gradserve_common.protocol.plots import PlotData, label, read_plot


class Plot:
    """A job's plot. It shows itself in a notebook."""

    def __init__(self, data: PlotData) -> None:
        require_matplotlib()
        self._data = data

    def save(self, path: str | PathLike[str]) -> None:
        """As SVG, PNG or PDF, by the suffix."""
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


def picture(api: Api, job_id: str, format: str) -> Flow[bytes]:
    """Without downloading the result. The service draws an SVG itself."""
    route = f"/v1/jobs/{quote(job_id, safe='')}/plot"
    if format == "svg":
        return (yield from api.call("GET", f"{route}.svg")).content
    if (data := read_plot((yield from api.call("GET", f"{route}.json")).text)) is None:
        raise RequestError(f"The plot of job {job_id} is from a newer gradserve. Upgrade, or save it as .svg.")
    return draw(data, format)
