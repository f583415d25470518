"""From a figure for each parameter to one for each layer."""

import math
from collections.abc import Callable, Iterable

from gradserve_common.protocol.plots import MAX_POINTS, label


def grouped_by_layer(figures: Iterable[tuple[str, float]]) -> dict[str, list[float]]:
    """A parameter of the model itself stands alone."""
    layers: dict[str, list[float]] = {}
    for name, figure in figures:
        layers.setdefault(name.rpartition(".")[0] or name, []).append(figure)
    return layers


def combined(groups: dict[str, list[float]], combine: Callable[[list[float]], float]) -> tuple[list[str], list[float]]:
    """Names and figures. Where there are more than a plot holds, neighbours share one."""
    names, parts = list(groups), list(groups.values())
    if (step := math.ceil(len(names) / MAX_POINTS)) > 1:
        starts = range(0, len(names), step)
        names = [f"{names[at]} (+{len(names[at : at + step]) - 1})" for at in starts]
        parts = [[figure for part in parts[at : at + step] for figure in part] for at in starts]
    return list(map(label, names)), list(map(combine, parts))
