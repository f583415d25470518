"""For each kind of node in autograd's graph, every sample's gradient with respect to an operand that they all share.

Going by nodes, and not by modules, finds functional calls, tied weights and the projections inside attention. A
formula is only a guess until `proof.py` has checked it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._samples.terms import Convolved, Dense, Form, Lookup, Outer, Term, Window
from gradserve_curvature._tensors.sums import widened
from gradserve_curvature._torch_internals import incoming_gradients, saved_by

# From (rows, …) to (samples, rows of each, …), for the samples in hand.
Rows = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Site:
    """One operand of one node."""

    node: Any
    position: int

    @cached_property
    def shape(self) -> torch.Size:
        source, output = self.node.next_functions[self.position]
        return torch.Size(incoming_gradients(source)[output].shape)

    @cached_property
    def output_shape(self) -> torch.Size:
        return torch.Size(incoming_gradients(self.node)[0].shape)

    @cached_property
    def saved(self) -> Callable[[str], Any]:
        """Each is read once, since a checkpoint runs its layers again for every reading."""
        return _Saved(self.node).__getitem__


class _Saved(dict[str, Any]):
    def __init__(self, node: Any) -> None:
        self._node = node

    def __missing__(self, name: str) -> Any:
        value = saved_by(self._node, name)
        self[name] = value.detach() if isinstance(value, Tensor) else value
        return self[name]


class Formula(NamedTuple):
    row_axes: Callable[[Site], Sequence[int]]
    """Of the node's output: those that the operand's gradient sums over, among which are the samples."""
    term: Callable[[Site, Tensor, Rows], Term]
    """Of the site, the cotangent δ of the node's output, and how its rows are shared out."""


def in_rows(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """Those axes as one, in front."""
    return tensor.movedim(tuple(axes), tuple(range(len(axes)))).flatten(0, len(axes) - 1) if axes else tensor[None]


def _axis(axis: int) -> Callable[[Site], Sequence[int]]:
    return lambda site: [axis % len(site.output_shape)]


def _broadcast_axes(site: Site) -> Sequence[int]:
    padded = (1,) * (len(site.output_shape) - len(site.shape)) + site.shape
    return [axis for axis, size in enumerate(padded) if size == 1]


def _leading_axes(site: Site) -> Sequence[int]:
    return range(len(site.output_shape) - 1)


def _broadcast(derivative: Callable[[Site, Tensor], Tensor] = lambda _, delta: delta) -> Formula:
    """Of an operation on each entry. `derivative` gives the cotangent of the operand as it was broadcast."""

    def term(site: Site, delta: Tensor, rows: Rows) -> Term:
        entries = in_rows(derivative(site, widened(delta)), _broadcast_axes(site))
        return Dense(rows(entries).sum(1).reshape(-1, site.shape.numel()))

    return Formula(_broadcast_axes, term)


def _by_channel(derivative: Callable[[Site, Tensor], Tensor] = lambda _, delta: delta) -> Formula:
    def term(site: Site, delta: Tensor, rows: Rows) -> Term:
        entries = derivative(site, widened(delta))
        return Dense(rows(entries.reshape(*entries.shape[:2], -1).sum(2)).sum(1))

    return Formula(_axis(0), term)


def _times(name: str) -> Formula:
    return _broadcast(lambda site, delta: delta * site.saved(name))


def _repeated(site: Site, delta: Tensor, rows: Rows) -> Term:
    """Along axis 0, as a class token or the weight of an instance norm is."""
    return Dense(rows(delta).flatten(1).unflatten(1, (-1, site.shape.numel())).sum(1))


def _layer_normalised(site: Site, delta: Tensor) -> Tensor:
    scaled: Tensor = (site.saved("input") - site.saved("result1")).to(delta).mul_(site.saved("result2")).mul_(delta)
    return scaled


def _batch_normalised(site: Site, delta: Tensor) -> Tensor:
    training = site.saved("training")
    mean, variance = (None if training else widened(site.saved(name)) for name in ("running_mean", "running_var"))
    eps = site.saved("eps" if site.node.name() == "NativeBatchNormBackward0" else "epsilon")
    return F.batch_norm(widened(site.saved("input")), mean, variance, training=training, eps=eps).mul_(delta)


def _group_normalised(site: Site, delta: Tensor) -> Tensor:
    x, mean, inverse_std = (widened(site.saved(name)) for name in ("input", "result1", "result2"))
    return ((x.reshape(*mean.shape, -1) - mean[..., None]) * inverse_std[..., None]).reshape(x.shape) * delta


def _matrix_product(other: str, *, is_second: bool) -> Formula:
    """Of y = x·W if `is_second`, or else of y = W·x. With three axes, the first runs over groups."""
    axis = -2 if is_second else -1

    def term(site: Site, delta: Tensor, rows: Rows) -> Term:
        def by_group(tensor: Tensor) -> Tensor:
            grouped = tensor if tensor.ndim == 3 else tensor[None]
            return rows(grouped.movedim(axis, 0)).transpose(1, 2)

        form = Form(site.shape[:-2].numel(), site.shape[-2], site.shape[-1], is_transposed=is_second)
        return Outer(by_group(delta), by_group(site.saved(other)), form)

    return Formula(_axis(axis), term)


def _vector_product(site: Site, delta: Tensor, rows: Rows) -> Term:
    return Dense((rows(delta)[..., None] * rows(site.saved("self"))).sum(1))


def _convolution(site: Site, delta: Tensor, rows: Rows) -> Term:
    """A transposed convolution's gradient is a plain one's, with its input and δ swapped."""
    kernel, groups = site.shape[2:], site.saved("groups")
    stride, padding, dilation = (_for_each_axis(site.saved(name), kernel) for name in ("stride", "padding", "dilation"))
    window, form = (
        Window(kernel, stride, padding, dilation),
        Form(groups, site.shape[0] // groups, site.shape[1:].numel()),
    )
    if site.saved("transposed"):  # with output_padding, the shapes need not be those of any plain convolution
        return Convolved(rows(site.saved("input")), rows(delta), window, form).outer()
    return Convolved(rows(delta), rows(site.saved("input")), window, form)


def _for_each_axis(values: Sequence[int], kernel: torch.Size) -> Sequence[int]:
    return values if len(values) == len(kernel) else list(values) * len(kernel)


def _lookup(indices_of: Callable[[Site], Tensor], site: Site, delta: Tensor, rows: Rows) -> Term:
    table, width = site.shape[0], site.shape[1:].numel()
    indices, right = rows(indices_of(site).reshape(-1)).long() % table, rows(delta.reshape(-1, width))
    return Lookup(indices, right, Form(1, table, width))


def _embedding(site: Site, delta: Tensor, rows: Rows) -> Term:
    indices = site.saved("indices")
    if (padding := site.saved("padding_idx")) in range(site.shape[0]):
        delta = delta * (indices != padding)[..., None]
    return _lookup(lambda _: indices, site, delta, rows)


_SHIFT, _CHANNEL_SHIFT = _broadcast(), _by_channel()
_BATCH_NORM = {1: _by_channel(_batch_normalised), 2: _CHANNEL_SHIFT}
_PRODUCT = {0: _matrix_product("mat2", is_second=False), 1: _matrix_product("self", is_second=True)}
_PRODUCT_AND_SHIFT = {0: _SHIFT, 1: _PRODUCT[0], 2: _matrix_product("mat1", is_second=True)}

# By the node's name, and the operand's position among its inputs.
FORMULAS: dict[str, dict[int, Formula]] = {
    "AddBackward0": {0: _SHIFT, 1: _SHIFT},
    "SubBackward0": {0: _SHIFT, 1: _broadcast(lambda _, delta: -delta)},
    "MulBackward0": {0: _times("other"), 1: _times("self")},
    "DivBackward0": {
        0: _broadcast(lambda site, delta: delta / site.saved("other")),
        1: _broadcast(lambda site, delta: -delta * site.saved("self") / site.saved("other") ** 2),
    },
    "PreluKernelBackward0": {1: _broadcast(lambda site, delta: delta * site.saved("self").clamp(max=0))},
    "ExpandBackward0": {0: _SHIFT},
    "RepeatBackward0": {0: Formula(_axis(0), _repeated)},
    "MmBackward0": _PRODUCT,
    "BmmBackward0": _PRODUCT,
    "AddmmBackward0": _PRODUCT_AND_SHIFT,
    "MvBackward0": {1: Formula(_axis(0), _vector_product)},
    "ConvolutionBackward0": {1: Formula(_axis(0), _convolution), 2: _CHANNEL_SHIFT},
    "EmbeddingBackward0": {0: Formula(_leading_axes, _embedding)},
    "IndexBackward0": {0: Formula(_leading_axes, partial(_lookup, lambda site: site.saved("indices")[0]))},
    "NativeBatchNormBackward0": _BATCH_NORM,
    "CudnnBatchNormBackward0": _BATCH_NORM,
    "NativeGroupNormBackward0": {1: _by_channel(_group_normalised), 2: _CHANNEL_SHIFT},
    "NativeLayerNormBackward0": {1: _broadcast(_layer_normalised), 2: _SHIFT},
    "FusedRmsNormBackward0": {1: _broadcast(lambda site, delta: delta * site.saved("input") * site.saved("result1"))},
}
