"""A plot as the bytes of a picture. matplotlib is imported at the first one."""

import atexit
import io
import os
import shutil
import tempfile
import threading
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

from gradserve_common.plots.layouts import LAYOUTS, LayoutName
from gradserve_common.protocol.plots import PlotData

# Without the date and matplotlib's address, a plot is always the same bytes, and links to nothing.
METADATA: dict[str, dict[str, None]] = {
    "svg": dict.fromkeys(["Creator", "Date", "Format", "Type"]),
    "png": dict.fromkeys(["Software"]),
    "pdf": dict.fromkeys(["Creator", "Producer", "CreationDate"]),
}
FORMATS = tuple(METADATA)
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "gradserve",
    "pdf.fonttype": 42,
    "savefig.dpi": 150,
    "font.size": 9.5,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
_LOCK = threading.Lock()  # matplotlib's settings and fonts belong to the process


def draw(plot: PlotData, format: str, layout: LayoutName = "wide") -> bytes:
    with _LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _make_room_for_font_list()
        from matplotlib import style

        from gradserve_common.plots.figure import figure_of

        with style.context(["default", STYLE]), io.BytesIO() as picture:
            figure_of(plot, LAYOUTS[layout]).savefig(picture, format=format, metadata=METADATA[format])
            return picture.getvalue()


@cache
def _make_room_for_font_list() -> None:
    """With no home, matplotlib uses a temporary folder. A read-only container may have only its shared memory."""
    try:
        tempfile.TemporaryFile().close()
    except OSError:
        if "MPLCONFIGDIR" not in os.environ:
            with suppress(OSError):
                os.environ["MPLCONFIGDIR"] = folder = tempfile.mkdtemp(prefix="matplotlib-", dir="/dev/shm")
                atexit.register(shutil.rmtree, folder, ignore_errors=True)
