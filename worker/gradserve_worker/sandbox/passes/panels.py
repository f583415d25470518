"""The panels that several kinds show, and what a kind makes its own from. The service draws them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gradserve_common.protocol.fields import SpectrumRequest
from gradserve_common.protocol.plots import MAX_SERIES, Level, Panel, Series, label, thinned
from gradserve_common.wire.by_layer import combined, grouped_by_layer

MATRIX_NAMES = {"hessian": "Hessian", "ggn": "GGN", "fisher": "Fisher", "empirical_fisher": "empirical Fisher"}


def trace_by_layer(matrix_name: str, per_parameter: Mapping[str, float]) -> list[Panel]:
    names, traces = combined(grouped_by_layer(per_parameter.items()), sum)
    series = [Series(style="stems", y=traces)] if traces and all(map(math.isfinite, traces)) else []
    title = f"Trace of the {matrix_name} by layer, {sum(traces):.4g} in all"
    return panel_of(series, title=title, x_label="layer", y_label="trace", names=names)


def by_group(figures: Mapping[str, Sequence[float]], labels: Sequence[str], **fields: Any) -> list[Panel]:
    """A series for each label, of each group's figure at that place. A group with fewer repeats its last."""
    names = thinned([name for name, own in figures.items() if all(map(math.isfinite, own))])
    series = [
        Series(label=text, style="stems", y=[figures[name][min(place, len(figures[name]) - 1)] for name in names])
        for place, text in enumerate(labels[:MAX_SERIES] if names else ())
    ]
    return panel_of(series, x_label="group", names=[group_label(name) for name in names], **fields)


def group_label(name: str) -> str:
    return label(name or "(the model itself)")


def matrix_name(request: SpectrumRequest) -> str:
    name = MATRIX_NAMES[request.matrix]
    return name if request.preconditioner is None else f"preconditioned {name}"


def solver_convergence(histories: list[list[float]], tol: float) -> list[Panel]:
    """A history for each vector. Of many, those that ended worst."""
    worst_first = sorted(range(len(histories)), key=lambda index: -histories[index][-1])
    series = []
    for index in sorted(worst_first[:MAX_SERIES]):
        series += series_of(enumerate(histories[index]), label=f"vector {index}" if len(histories) > 1 else "")
    level = Level(label=f"tol = {tol:g}", y=tol)
    return _convergence(series, title="Convergence of MINRES", x_label="products", level=level)


def deq_convergence(residuals: Mapping[str, list[float]]) -> list[Panel]:
    """A history for each solve. Of many, the longest."""
    names = list(residuals)
    if len(names) > MAX_SERIES:
        names = sorted(names, key=lambda name: -len(residuals[name]))[:MAX_SERIES]
    series = [line for name in names for line in series_of(enumerate(residuals[name], 1), label=label(name))]
    return _convergence(series, title="Convergence of the DEQ, in the last batch", x_label="evaluations of the cell")


def _convergence(series: list[Series], **fields: Any) -> list[Panel]:
    return panel_of(series, y_label="relative residual", y_scale="log", **fields)


def series_of(points: Iterable[tuple[float, float]], **fields: Any) -> list[Series]:
    kept = thinned([(x, y) for x, y in points if math.isfinite(x) and math.isfinite(y)])
    return [Series(x=[x for x, _ in kept], y=[y for _, y in kept], **fields)] if kept else []


def panel_of(series: list[Series], **fields: Any) -> list[Panel]:
    return [Panel(series=series, **fields)] if series else []
