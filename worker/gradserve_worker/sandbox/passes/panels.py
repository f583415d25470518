"""What the kinds' plots show. The service draws them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from gradserve_common.protocol.plots import MAX_SERIES, Level, Panel, Series, label, thinned
from gradserve_common.wire.by_layer import combined, grouped_by_layer

MATRIX_NAMES = {"hessian": "Hessian", "ggn": "GGN", "fisher": "Fisher", "empirical_fisher": "empirical Fisher"}


def spectral_density(matrix: str, grid: Tensor, density: Tensor, size: int) -> list[Panel]:
    heights = density.tolist()
    series = _series(zip(grid.tolist(), heights, strict=True), style="area")
    # One eigenvalue of `size` stands at least 1/size as high as the peak. Far below that are only the kernel's tails.
    floor = max(heights) / size / 100
    title = f"Spectral density of the {MATRIX_NAMES[matrix]}"
    return _panel(series, title=title, x_label="eigenvalue", y_label="density", y_scale="log", y_min=floor)


def eigenvalues(matrix: str, values: list[float], *, preconditioned: bool) -> list[Panel]:
    title = f"Eigenvalues of the {'preconditioned ' * preconditioned}{MATRIX_NAMES[matrix]}"
    series = _series(enumerate(values, 1), style="stems")
    return _panel(series, title=title, x_label="rank, most extreme first", y_label="eigenvalue")


def trace_by_layer(matrix: str, per_parameter: Mapping[str, float]) -> list[Panel]:
    names, traces = combined(grouped_by_layer(per_parameter.items()), sum)
    series = [Series(style="stems", y=traces)] if traces and all(map(math.isfinite, traces)) else []
    title = f"Trace of the {MATRIX_NAMES[matrix]} by layer, {sum(traces):.4g} in all"
    return _panel(series, title=title, x_label="layer", y_label="trace", names=names)


def solver_convergence(histories: list[list[float]], tol: float) -> list[Panel]:
    """A history for each vector. Of many, those that ended worst."""
    shown = sorted(sorted(range(len(histories)), key=lambda at: -histories[at][-1])[:MAX_SERIES])
    names = {at: f"vector {at}" if len(histories) > 1 else "" for at in shown}
    series = [it for at, name in names.items() for it in _series(enumerate(histories[at]), label=name)]
    level = Level(label=f"tol = {tol:g}", y=tol)
    return _convergence(series, title="Convergence of MINRES", x_label="products", level=level)


def deq_convergence(reports: Mapping[str, Any]) -> list[Panel]:
    """Takes each solve's `residuals` out of the layers' reports, which go into the record."""
    solves = [
        (f"{layer}, {direction}", residuals)
        for layer, report in reports.items()
        for direction, solve in report.items()
        if isinstance(solve, dict) and (residuals := solve.pop("residuals", None))
    ]
    longest = sorted(solves, key=lambda it: -len(it[1]))[:MAX_SERIES] if len(solves) > MAX_SERIES else solves
    series = [it for name, residuals in longest for it in _series(enumerate(residuals, 1), label=label(name))]
    return _convergence(series, title="Convergence of the DEQ, in the last batch", x_label="evaluations of the cell")


def _convergence(series: list[Series], **fields: Any) -> list[Panel]:
    return _panel(series, y_label="relative residual", y_scale="log", **fields)


def _series(points: Iterable[tuple[float, float]], **fields: Any) -> list[Series]:
    kept = thinned([(x, y) for x, y in points if math.isfinite(x) and math.isfinite(y)])
    return [Series(x=[x for x, _ in kept], y=[y for _, y in kept], **fields)] if kept else []


def _panel(series: list[Series], **fields: Any) -> list[Panel]:
    return [Panel(series=series, **fields)] if series else []
