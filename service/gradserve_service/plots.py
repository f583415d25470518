"""Finds a plot in its job's result, and draws it off the event loop."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress

from gradserve_common.plots.drawing import draw
from gradserve_common.plots.layouts import LayoutName
from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.plots import PLOT_KEY, PlotData, read_plot
from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.tensorfile import MAX_RESULT_HEADER_BYTES, TensorFileError, read_header

# Opened by itself, an SVG is a page of this site. matplotlib's styles are inline.
SVG_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; sandbox",
    "X-Content-Type-Options": "nosniff",
}
# Plots are drawn one at a time. Waiting in the loop's own threads, they would hold up every download.
_DRAWER = ThreadPoolExecutor(1, "plots")


async def plot_in(result: AsyncGenerator[bytes], record: JobRecord) -> PlotData:
    """Reads no further than the header."""
    start = b""
    async with aclosing(result):
        async for piece in result:
            start += piece
            if len(start) >= min(8 + int.from_bytes(start[:8], "little"), MAX_RESULT_HEADER_BYTES):
                break
    with suppress(TensorFileError):
        header = await asyncio.to_thread(read_header, start, record.result_bytes)
        if plot := read_plot(header.metadata.get(PLOT_KEY)):
            return plot
    raise Refusal(
        "not_found",
        f"The plot of job {record.id} is damaged, or from a newer gradserve. Run it again, or upgrade the service.",
    )


async def as_svg(plot: PlotData, layout: LayoutName) -> bytes:
    return await asyncio.get_running_loop().run_in_executor(_DRAWER, draw, plot, "svg", layout)
