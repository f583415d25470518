"""The normalisations. Torch's derivatives of their derivatives take the mean and the variance for constants."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, result2: Tensor
) -> Tensor:
    axes = list(range(-len(normalized_shape), 0))
    return _affine(_with_unit_mean_square(input - input.mean(axes, keepdim=True), axes, result2), weight, bias)


def rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, result1: Tensor) -> Tensor:
    return _affine(_with_unit_mean_square(input, list(range(-len(normalized_shape), 0)), result1), weight, None)


def varies_bias_alone(node: Any) -> bool:
    """Torch's second derivative raises if there is no weight. Reading the weight would run a checkpoint again."""
    _, (weight, _), (bias, _) = node.next_functions
    return weight is None and bias is not None


def group_norm(
    input: Tensor,
    weight: Tensor | None,
    group: int,
    eps: float | None = None,
    bias: Tensor | None = None,
    result2: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """From torch 2.16 its node keeps no `eps`, which then follows from `result2`, the kernel's own r."""
    grouped = input.reshape(len(input), group, input.shape[1:].numel() // group)
    mean = grouped.mean(2)
    centred = grouped - mean[..., None]
    variance = (centred * centred).mean(2)
    if eps is None:
        assert result2 is not None
        r = (variance - variance.detach() + result2.detach().reshape_as(variance) ** -2).rsqrt()
    else:
        r = (variance + eps).rsqrt()
    normalised = (centred * r[..., None]).reshape(input.shape)
    return _affine(normalised, _by_channel(weight, input), _by_channel(bias, input)), mean, r


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = True,
    eps: float = 0.0,
    epsilon: float = 0.0,  # cuDNN's name for it
) -> Tensor:
    """Instance normalisation comes down to this too."""
    mean, variance = _by_channel(running_mean, input), _by_channel(running_var, input)
    if training or mean is None or variance is None:
        axes = [0, *range(2, input.dim())]
        mean = input.mean(axes, keepdim=True)
        variance = (input - mean).square().mean(axes, keepdim=True)
    normalised = (input - mean) * (variance + (eps or epsilon)).rsqrt()
    return _affine(normalised, _by_channel(weight, input), _by_channel(bias, input))


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _with_unit_mean_square(x: Tensor, axes: list[int], r: Tensor) -> Tensor:
    """x / √(m + ε), with m = mean x². These nodes keep no ε, but they keep r = 1 / √(m + ε) at the present x."""
    m = (x * x).mean(axes, keepdim=True)
    r = r.reshape(m.shape)
    return x * (r * (1 + r * r * (m - m.detach())).rsqrt())


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(values: Tensor | None, like: Tensor) -> Tensor | None:
    return None if values is None else values.reshape(-1, *[1] * (like.dim() - 2))
