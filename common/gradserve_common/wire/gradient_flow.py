"""The size of the gradient from layer to layer. Every `grad` job pays for it, so it is one pass and little else."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gradserve_common.protocol.plots import Panel, Series
from gradserve_common.wire.by_layer import combined, grouped_by_layer
from gradserve_common.wire.torch_internals import norm_of_each
from gradserve_common.wire.trees import Tree, flatten

TITLE = "Gradient flow"
SURE = 1e-12, 1e15  # a norm between these has lost nothing to its squares in float32


def gradient_flow(tensors: Mapping[str, Tree]) -> list[Panel]:
    """Of a result's `taps`, and of its `input_grad` and `grad`."""
    panels = []
    if taps := tensors.get("taps"):
        panels += _panel(
            f"{TITLE} at the taps", "tap", {name: [norm] for name, norm in zip(taps, _norms(taps), strict=True)}
        )
    grad = tensors.get("grad", {})
    layers = grouped_by_layer(zip(grad, _norms(grad), strict=True))
    if "input_grad" in tensors:
        layers = {"(input)": _norms(flatten(tensors["input_grad"])[0])} | layers
    return panels + _panel(TITLE, "layer", layers)


def _panel(title: str, x_label: str, groups: dict[str, list[float]]) -> list[Panel]:
    names, norms = combined(groups, lambda parts: math.hypot(*parts))
    if not norms or not all(map(math.isfinite, norms)):
        return []
    series = [Series(y=norms)]
    return [Panel(title=title, x_label=x_label, y_label="gradient norm", y_scale="log", names=names, series=series)]


def _norms(named: Mapping[str, Tensor]) -> list[float]:
    tensors = [tensor if tensor.layout is torch.strided else tensor.to_dense() for tensor in named.values()]
    if not tensors:
        return []
    norms = torch.stack([norm.to(tensors[0].device) for norm in norm_of_each(tensors)]).tolist()  # one wait for a GPU
    return [
        norm if SURE[0] < norm < SURE[1] else _scaled_norm(tensor) for tensor, norm in zip(tensors, norms, strict=True)
    ]


def _scaled_norm(tensor: Tensor) -> float:
    """A gradient that vanishes or explodes is what the plot is for."""
    if not tensor.numel() or not (peak := torch.linalg.vector_norm(tensor, math.inf)):
        return 0.0
    return float(peak.item() * torch.linalg.vector_norm(tensor / peak).item())
