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

from gradserve_curvature._autograd.graphs import nodes_behind
from gradserve_curvature._tensors.out_of_memory import is_machines_fault
from gradserve_curvature._tensors.sums import read_together
from gradserve_curvature._torch_internals import saved_by

Layout = Callable[[Tensor], Tensor]  # from (rows, …) to (samples, rows of each, …)
Formula = Callable[[Any, Tensor, Tensor, Layout], Tensor]  # of the node, the parameter and δ, the output's cotangent


def _linear_weight(node: Any, _weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    x: Tensor = saved_by(node, "mat1" if node.name() == "AddmmBackward0" else "self")
    return rows(delta).mT @ rows(x)


def _shift(_node: Any, bias: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    return rows(delta.reshape(-1, bias.numel())).sum(1)


def _layer_norm_weight(node: Any, weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    x, mean, inverse_std = (saved_by(node, name) for name in ("input", "result1", "result2"))
    return _shift(node, weight, delta * (x - mean) * inverse_std, rows)


def _channel_shift(_node: Any, _bias: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    return rows(delta.reshape(*delta.shape[:2], -1).sum(2)).sum(1)


def _batch_norm_weight(node: Any, weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    training = saved_by(node, "training")
    mean, variance = (None if training else saved_by(node, name) for name in ("running_mean", "running_var"))
    eps = saved_by(node, "eps" if node.name() == "NativeBatchNormBackward0" else "epsilon")
    normalised = F.batch_norm(saved_by(node, "input"), mean, variance, training=training, eps=eps)
    return _channel_shift(node, weight, delta * normalised, rows)


def _group_norm_weight(node: Any, weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    x, mean, inverse_std = (saved_by(node, name) for name in ("input", "result1", "result2"))
    normalised = (x.reshape(*mean.shape, -1) - mean[..., None]) * inverse_std[..., None]
    return _channel_shift(node, weight, delta * normalised.reshape(x.shape), rows)


def _convolution_weight(node: Any, _weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    *options, groups = (saved_by(node, name) for name in _CONVOLUTION_OPTIONS)
    delta, x, weight = rows(delta), rows(saved_by(node, "input")), saved_by(node, "weight")

    def by_weight(delta: Tensor, x: Tensor, weight: Tensor, groups: int) -> Tensor:
        wanted = False, True, False
        gradient: Tensor = torch.ops.aten.convolution_backward(delta, x, weight, None, *options, groups, wanted)[1]
        return gradient

    if delta.is_cpu:
        return torch.stack([by_weight(*sample, weight, groups) for sample in zip(delta, x, strict=True)])
    # An accelerator prefers one large call: each sample becomes groups of its own, beside the others' channels.
    count = len(delta)
    delta, x = (tensor.transpose(0, 1).flatten(1, 2) for tensor in (delta, x))
    weights = weight.new_empty(count * len(weight), *weight.shape[1:])  # only their shape is read
    return by_weight(delta, x, weights, count * groups)


def _embedding_weight(node: Any, weight: Tensor, delta: Tensor, rows: Layout) -> Tensor:
    indices, delta = rows(saved_by(node, "indices").reshape(-1)).long(), rows(delta.reshape(-1, weight.shape[1]))
    stack = delta.new_zeros((len(delta), *weight.shape)).scatter_add_(1, indices[..., None].expand_as(delta), delta)
    if (padding := saved_by(node, "padding_idx")) in range(len(weight)):
        stack[:, padding] = 0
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
        nodes = [node for node in plain if node in scaled]
        are_by_position = read_together([_is_by_position(plain[node], scaled.pop(node), c) for node in nodes])
        for node, is_by_position in zip(nodes, are_by_position, strict=True):
            delta, rows = plain.pop(node), partial(_by_position if is_by_position else _by_sample, count=len(c))
            for parameter, formula in self._uses[node]:
                try:
                    term = formula(node, parameter, delta, rows).reshape(len(c), *parameter.shape)
                except (RuntimeError, ValueError) as error:  # the layer has no rows for each sample
                    if is_machines_fault(error):
                        raise
                    continue
                except AttributeError:  # this torch's node keeps other things
                    continue
                term = term.to(parameter.dtype)
                stacks[parameter] = stacks[parameter].add_(term) if parameter in stacks else term
        return stacks


def _by_sample(tensor: Tensor, count: int) -> Tensor:
    return torch.unflatten(tensor, 0, (count, -1))


def _by_position(tensor: Tensor, count: int) -> Tensor:
    return torch.unflatten(tensor, 0, (-1, count)).transpose(0, 1)


def _is_by_position(plain: Tensor, scaled: Tensor, c: Tensor) -> Tensor:
    """Whether rows go position by position, as inside attention and RNNs. Sample i's were scaled by cᵢ."""
    count = len(c)
    if plain.ndim not in (2, 3) or plain.shape[:-1].numel() % count:
        return c.new_zeros((), dtype=torch.bool)
    before, after = (cotangent.flatten(0, -2).abs().sum(1) for cotangent in (plain, scaled))
    miss_by_sample, miss_by_position = (
        (rows(after, count) - c.abs()[:, None] * rows(before, count)).square().sum()
        for rows in (_by_sample, _by_position)
    )
    return miss_by_position < miss_by_sample
