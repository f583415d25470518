"""Every sample's gradient by a layer's parameters, from the layer's input and one backward pass (Goodfellow, 2015).

Layers are found in autograd's graph, so functional calls and tied weights count too. The results are guesses: they
are wrong if samples interact, or if a parameter has a use that no formula here covers. The caller checks them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._graphs import nodes_behind

Layout = Callable[[Tensor], Tensor]  # from (rows, …) to (samples, rows of each, …)
Formula = Callable[[Any, Tensor, Tensor, Layout], Tensor]  # of the node, the parameter and δ, the output's cotangent


def _linear_weight(node: Any, _weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    x = node._saved_mat1 if node.name() == "AddmmBackward0" else node._saved_self
    return rows(delta).mT @ rows(x)


def _shift(_node: Any, bias: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    return rows(delta.reshape(-1, bias.numel())).sum(1)


def _layer_norm_weight(node: Any, weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    return _shift(node, weight, delta * (node._saved_input - node._saved_result1) * node._saved_result2, rows)


def _channel_shift(_node: Any, _bias: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    return rows(delta.reshape(*delta.shape[:2], -1).sum(2)).sum(1)


def _batch_norm_weight(node: Any, weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    mean, variance = node._saved_running_mean, node._saved_running_var
    if node._saved_training:
        mean = variance = None
    normalised = F.batch_norm(node._saved_input, mean, variance, training=node._saved_training, eps=node._saved_eps)
    return _channel_shift(node, weight, delta * normalised, rows)


def _group_norm_weight(node: Any, weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    normalised = F.group_norm(node._saved_input, node._saved_group, eps=node._saved_eps)
    return _channel_shift(node, weight, delta * normalised, rows)


def _convolution_weight(node: Any, weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    options = [getattr(node, f"_saved_{name}") for name in _CONVOLUTION_OPTIONS]
    backward, wanted = torch.ops.aten.convolution_backward, (False, True, False)
    pairs = zip(rows(delta), rows(node._saved_input), strict=True)
    return torch.stack([backward(d, x, node._saved_weight, None, *options, wanted)[1] for d, x in pairs])


def _embedding_weight(node: Any, weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    indices, delta = rows(node._saved_indices.reshape(-1)).long(), rows(delta.reshape(-1, weight.shape[1]))
    stack = delta.new_zeros((len(delta), *weight.shape)).scatter_add_(1, indices[..., None].expand_as(delta), delta)
    if node._saved_padding_idx in range(len(weight)):
        stack[:, node._saved_padding_idx] = 0
    return stack


_CONVOLUTION_OPTIONS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
# By the node's name and the position of the parameter among its inputs.
_FORMULAS: dict[str, dict[int, Formula]] = {
    "AddBackward0": {0: _shift, 1: _shift},
    "AddmmBackward0": {0: _shift, 2: _linear_weight},
    "MmBackward0": {1: _linear_weight},
    "ConvolutionBackward0": {1: _convolution_weight, 2: _channel_shift},
    "CudnnBatchNormBackward0": {1: _batch_norm_weight, 2: _channel_shift},
    "NativeBatchNormBackward0": {1: _batch_norm_weight, 2: _channel_shift},
    "NativeGroupNormBackward0": {1: _group_norm_weight, 2: _channel_shift},
    "NativeLayerNormBackward0": {1: _layer_norm_weight, 2: _shift},
    "EmbeddingBackward0": {0: _embedding_weight},
}


class LayerGradients:
    """Watch the backward pass of Σ cᵢ·ℓᵢ and then that of Σ ℓᵢ; then ask for the stacks."""

    def __init__(self, losses: Tensor, variables: Sequence[Tensor]) -> None:
        chosen = set(variables)
        self._uses: dict[Any, list[tuple[Tensor, Formula]]] = defaultdict(list)
        for node in nodes_behind([losses]):
            for position, formula in _FORMULAS.get(node.name(), {}).items():
                source = node.next_functions[position][0]
                if formula is _linear_weight:  # y = x·Wᵀ
                    source = source.next_functions[0][0] if source and source.name() == "TBackward0" else None
                if getattr(source, "variable", None) in chosen:
                    self._uses[node].append((source.variable, formula))
        self._passes: list[dict[Any, Tensor]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._passes.append({})
        with ExitStack() as hooks:
            for node in self._uses:
                hooks.enter_context(node.register_prehook(partial(self._keep, node)))
            yield

    def _keep(self, node: Any, cotangents: Sequence[Tensor | None]) -> None:
        if cotangents[0] is not None:
            self._passes[-1][node] = cotangents[0]

    @torch.no_grad()
    def stacks(self, c: Tensor) -> dict[Tensor, Tensor]:
        scaled, plain = self._passes
        stacks: dict[Tensor, Tensor] = {}
        for node in [it for it in plain if it in scaled]:
            delta = plain.pop(node)
            rows = _layout(delta, scaled.pop(node), c)
            for parameter, formula in self._uses[node]:
                try:
                    term = formula(node, parameter, delta, rows).reshape(len(c), *parameter.shape)
                except torch.OutOfMemoryError:
                    raise
                except (RuntimeError, ValueError):  # the layer has no rows for each sample
                    continue
                term = term.to(parameter.dtype)
                stacks[parameter] = stacks[parameter].add_(term) if parameter in stacks else term
        return stacks


def _layout(plain: Tensor, scaled: Tensor, c: Tensor) -> Layout:
    """Sample by sample, or, as inside attention and RNNs, position by position: sample i's rows were scaled by cᵢ."""
    count = len(c)

    def by_sample(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 0, (count, -1))

    def by_position(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 0, (-1, count)).transpose(0, 1)

    if plain.ndim not in (2, 3) or plain.shape[:-1].numel() % count:
        return by_sample
    before, after = (it.flatten(0, -2).abs().sum(1) for it in (plain, scaled))
    return min(by_sample, by_position, key=lambda rows: float((rows(after) - c.abs()[:, None] * rows(before)).norm()))
