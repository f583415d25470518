"""Bags of embeddings, attention, unpooling and transposed convolutions."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._errors import NotDifferentiableError
from gradserve_curvature._torch_internals import masked_softmax

_SUM, _MEAN, _MAX = range(3)  # the modes of a bag


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    result3: Tensor,
    output_shape: torch.Size,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    per_sample_weights: Tensor | None = None,
    padding_idx: int = -1,
) -> Tensor:
    if scale_grad_by_freq:
        raise NotDifferentiableError(
            "With scale_grad_by_freq, the backward of embedding_bag gives no true gradient, so it has no derivative.",
            "Set scale_grad_by_freq=False.",
            operation="embedding_bag",
        )
    positions = torch.arange(len(indices), device=indices.device)
    bags = (torch.searchsorted(offsets.long().contiguous(), positions, right=True) - 1).clamp(min=0)
    counted = (indices != padding_idx).to(weight.dtype)
    count, width = output_shape
    # One more bag takes whatever follows the last offset.
    sizes = counted.new_zeros(count + 1).index_add(0, bags, counted)[:count, None]
    if mode == _MAX:
        return weight.gather(0, result3[:count].long().clamp(min=0)) * (sizes > 0)
    shares = counted if per_sample_weights is None else counted * per_sample_weights
    sums = weight.new_zeros(count + 1, width).index_add(0, bags, weight[indices.long()] * shares[:, None])[:count]
    return sums / sizes.clamp(min=1) if mode == _MEAN else sums


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,  # the GPU's kernels' name for it
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    if dropout_p:
        raise NotDifferentiableError(
            "The backward of a fused scaled_dot_product_attention with dropout has no derivative.",
            "Call the model under torch.nn.attention.sdpa_kernel(SDPBackend.MATH), or in eval mode.",
            operation="scaled_dot_product_attention",
        )
    key, value = (heads.repeat_interleave(query.shape[-3] // heads.shape[-3], -3) for heads in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    for mask in (attn_mask, attn_bias):
        if mask is not None:
            scores = scores + mask
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    weights: Tensor = masked_softmax(scores, -1)
    return weights @ value


def max_unpool(self: Tensor, indices: Tensor, output_shape: torch.Size, *, axes: int) -> Tensor:
    """Of the values that share a place, the last is kept. Torch gives the gradient to them all."""
    values, places = self.flatten(-axes), indices.flatten(-axes)
    kept = values * _is_last_at_its_place(places, output_shape[-axes:].numel())
    return values.new_zeros(output_shape).flatten(-axes).scatter_add(-1, places, kept).reshape(output_shape)


def has_shared_places(indices: Tensor, *, axes: int) -> bool:
    """As after pooling with windows that overlap."""
    return bool(indices.numel()) and not _is_last_at_its_place(indices.flatten(-axes), int(indices.max()) + 1).all()


def _is_last_at_its_place(places: Tensor, count: int) -> Tensor:
    order = torch.arange(places.shape[-1], device=places.device).expand_as(places)
    last = places.new_zeros((*places.shape[:-1], count)).scatter_reduce(-1, places, order, "amax")
    return last.gather(-1, places) == order


def transposed_convolution(
    input: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
    bias: Tensor | None = None,
) -> Tensor:
    """With its padding as a step of its own: torch's third derivative raises if there is `output_padding`."""
    axes = input.dim() - 2
    y = torch.convolution(input, weight, None, stride, [0] * axes, dilation, True, [0] * axes, groups)
    margins = [(-padding[axis % len(padding)], output_padding[axis % len(output_padding)]) for axis in range(axes)]
    y = F.pad(y, [side for cut, added in reversed(margins) for side in (0, max(cut + added, 0))])
    y = F.pad(y, [side for cut, added in reversed(margins) for side in (cut, min(cut + added, 0))])
    return y if bias is None else y + bias.reshape(-1, *[1] * axes)


def has_output_padding(transposed: bool, output_padding: Sequence[int]) -> bool:
    return transposed and any(output_padding)
