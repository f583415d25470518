"""GroupNorm, and LayerNorm, which is GroupNorm with one group and one pixel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._rules.rule import Rule, Tensors, Wanted


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    with torch.no_grad():
        y = F.layer_norm(input, normalized_shape, weight, bias, eps)
    return _GroupStatistics(1, math.prod(normalized_shape), 1, eps).attach(y, input, weight, bias)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    with torch.no_grad():
        y = F.group_norm(input, num_groups, weight, bias, eps)
    rule = _GroupStatistics(num_groups, input.shape[1] // num_groups, math.prod(input.shape[2:]), eps)
    return rule.attach(y, input, weight, bias)


@dataclass
class _GroupStatistics(Rule):
    """y = γ·x̂ + β with x̂ = r·(x − mean x). The Jacobian of x̂ is Q u = r·(u − mean u − x̂·mean(u·x̂)).

    With h = γ·g, the derivative of ⟨tangents, Jᵀg⟩ by x is
    Q(γ̇·g) − r·(Qh·mean(ẋ·x̂) + Qẋ·mean(h·x̂) + x̂·mean(h·Qẋ)).
    Everything is indexed by sample, group, channel in the group and pixel, and a mean is over the last two.
    """

    groups: int
    channels: int
    pixels: int
    eps: float

    def formula(self, *inputs: Tensor) -> Tensor:
        x, gamma, beta = inputs
        centred = self._grouped(x) - _mean(self._grouped(x))
        y = self._times(gamma, centred * (_mean(centred.square()) + self.eps).rsqrt())
        return (y if beta is None else y + self._spread(beta)).reshape(x.shape)

    def constants(self, y: Tensor, inputs: Tensors) -> Tensors:
        x_hat, _, r = torch.native_layer_norm(
            self._grouped(inputs[0]), (self.channels, self.pixels), None, None, self.eps
        )
        return x_hat, r

    def prepared(self, g: Tensor) -> Tensor:
        return g.contiguous()

    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        (x, gamma, beta), (x_hat, r), g = inputs, constants, self._grouped(g)
        return (
            _q(self._times(gamma, g), x_hat, r).view(x.shape) if wanted[0] else None,
            _per_channel(g * x_hat, gamma) if wanted[1] else None,
            _per_channel(g, beta) if wanted[2] else None,
        )

    def product_constants(self, g: Tensor, inputs: Tensors, constants: Tensors) -> Tensors:
        (x_hat, r), h = constants, self._times(inputs[1], self._grouped(g))
        return _q(h, x_hat, r), _mean(h * x_hat)

    def product(self, tangents: Tensors, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        (dx, d_gamma, d_beta), (x, gamma, _), (x_hat, r, q_h, mean_h_x) = tangents, inputs, constants
        g, dx = self._grouped(g), torch.zeros_like(x_hat) if dx is None else self._grouped(dx)
        q_dx = _q(dx, x_hat, r)
        dy = by_x = by_gamma = None
        if wanted[1] or wanted[2]:
            g_q_dx = g * q_dx
            by_gamma = _per_channel(g_q_dx, gamma) if wanted[2] else None
            by_x = torch.zeros_like(x_hat) if d_gamma is None else _q(self._times(d_gamma, g), x_hat, r)
            by_x.addcmul_(q_h, r * _mean(dx * x_hat), value=-1).addcmul_(q_dx, r * mean_h_x, value=-1)
            by_x = by_x.addcmul_(x_hat, r * _mean(self._times(gamma, g_q_dx)), value=-1).view(x.shape)
        if wanted[0]:
            dy = self._times(gamma, q_dx)
            dy = dy if d_gamma is None else dy.addcmul_(x_hat, self._spread(d_gamma))
            dy = (dy if d_beta is None else dy.add_(self._spread(d_beta))).view(x.shape)
        return dy, by_x, by_gamma, None

    def _grouped(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().view(-1, self.groups, self.channels, self.pixels)

    def _spread(self, per_channel: Tensor) -> Tensor:
        return per_channel.reshape(self.groups, self.channels, 1)

    def _times(self, per_channel: Tensor | None, u: Tensor) -> Tensor:
        return u if per_channel is None else u * self._spread(per_channel)


def _q(u: Tensor, x_hat: Tensor, r: Tensor) -> Tensor:
    """By torch's backward kernel, told that its input is standardised."""
    projected: Tensor = torch.ops.aten.native_layer_norm_backward(
        u, x_hat, x_hat.shape[2:], torch.zeros_like(r), torch.ones_like(r), None, None, (True, False, False)
    )[0]
    return projected.mul_(r)


def _mean(u: Tensor) -> Tensor:
    return u.mean((2, 3), keepdim=True)


def _per_channel(u: Tensor, parameter: Tensor) -> Tensor:
    return u.sum((0, 3)).view(parameter.shape)
