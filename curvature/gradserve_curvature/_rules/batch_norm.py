"""BatchNorm: a scale and a shift in eval mode, and a closed form in train mode."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._rules.bilinear import Bilinear
from gradserve_curvature._rules.folding import Folding, with_folded_way
from gradserve_curvature._rules.layout import channels_last, entered, marked
from gradserve_curvature._rules.rule import Rule, Tensors, Wanted


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    folding: Folding | None = None,
) -> Tensor | None:
    statistics = [statistic for statistic in (running_mean, running_var) if statistic is not None]
    if any(statistic.requires_grad for statistic in statistics) or any(
        tensor is not None and tensor.dim() != 1 for tensor in (*statistics, weight, bias)
    ):
        return None
    with torch.no_grad():
        y = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    x, gamma = entered(input), input.new_ones(input.shape[1]) if weight is None else weight
    if training:
        return marked(_BatchStatistics(eps).attach(y, x, gamma, bias))
    mean, variance = statistics
    scale = gamma * (variance + eps).rsqrt()
    y = marked(_ScaleAndShift().attach(y, x - _spread(mean, x), scale, bias))
    return y if folding is None else with_folded_way(folding, y, input, mean, scale, bias)


class _ScaleAndShift(Bilinear):
    def formula(self, *inputs: Tensor) -> Tensor:
        return _scaled(*inputs)

    def prepared(self, g: Tensor) -> Tensor:
        return _dense(g)

    def added(self, y: Tensor, x: Tensor, w: Tensor) -> Tensor:
        return y.addcmul_(x, _spread(w, x))

    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        x, scale, _ = inputs
        return _kernel(g, x, scale, wanted, projected=False)


@dataclass
class _BatchStatistics(Rule):
    """y = γ·x̂ + β with x̂ = r·(x − mean x). The Jacobian of x̂ is r·P, with P u = u − mean u − x̂·mean(u·x̂).

    With a = mean(ẋ·x̂), b = mean(g·x̂) and c = mean(g·Pẋ), the derivative of ⟨tangents, Jᵀg⟩ by x is
    r·(γ̇ − γ·r·a)·Pg − γ·r²·(b·Pẋ + c·x̂).
    """

    eps: float

    def formula(self, *inputs: Tensor) -> Tensor:
        x, gamma, beta = inputs
        axes = [0, *range(2, x.dim())]
        centred = x - x.mean(axes, keepdim=True)
        return _scaled(centred, gamma * (centred.square().mean(axes) + self.eps).rsqrt(), beta)

    def constants(self, y: Tensor, inputs: Tensors) -> Tensors:
        # The channels-last kernel sums with fewer digits.
        x_hat, _, r = torch.native_batch_norm(inputs[0].contiguous(), None, None, None, None, True, 0.0, self.eps)
        return _dense(x_hat), r

    def prepared(self, g: Tensor) -> Tensor:
        return _dense(g)

    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        x_hat, r = constants
        return _kernel(g, x_hat, inputs[1] * r, wanted, projected=True)

    def product_constants(self, g: Tensor, inputs: Tensors, constants: Tensors) -> Tensors:
        x_hat, r = constants
        return _kernel(g, x_hat, torch.ones_like(r), (True, True, False), projected=True)[:2]

    def product(self, tangents: Tensors, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        (dx, d_gamma, d_beta), gamma, (x_hat, r, p_g, sum_b) = tangents, inputs[1], constants
        d_gamma = torch.zeros_like(r) if d_gamma is None else d_gamma
        dy = _scaled(x_hat, d_gamma, d_beta) if wanted[0] else None
        if dx is None:
            return dy, _scaled(p_g, r * d_gamma) if wanted[1] else None, None, None
        p_dx, sum_a, _ = _kernel(_dense(dx), x_hat, torch.ones_like(r), (True, True, False), projected=True)
        if dy is not None:
            dy.addcmul_(p_dx, _spread(gamma * r, g))
        if not any(wanted[1:]):
            return dy, None, None, None
        sum_c = _kernel(g, p_dx, r, (False, True, False), projected=False)[1]
        k = -gamma * r * r / (g.numel() // len(r))
        by_x = p_dx.mul_(_spread(k * sum_b, g)).addcmul_(x_hat, _spread(k * sum_c, g))
        return dy, by_x.addcmul_(p_g, _spread(r * d_gamma + k * sum_a, g)), r * sum_c, None


def _kernel(u: Tensor, x: Tensor, scale: Tensor, wanted: Wanted, *, projected: bool) -> Tensors:
    """scale·u or scale·Pu, Σ u·x and Σ u at once: torch's backward kernel, told that x is standardised."""
    zeros, ones = torch.zeros_like(scale), torch.ones_like(scale)
    results: Tensors = torch.ops.aten.native_batch_norm_backward(
        u, _dense(x), scale.contiguous(), zeros, ones, zeros, ones, projected, 0.0, wanted
    )
    return results


def _dense(tensor: Tensor) -> Tensor:
    """With the strides that its shape implies, even along axes of length 1, by which the kernel picks its loop."""
    if tensor.dim() != 4:
        return tensor.contiguous()
    if 1 in tensor.shape:
        return tensor.clone(memory_format=torch.channels_last)
    return channels_last(tensor)


def _scaled(x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
    return x * _spread(scale, x) if shift is None else torch.addcmul(_spread(shift, x), x, _spread(scale, x))


def _spread(per_channel: Tensor, like: Tensor) -> Tensor:
    return per_channel.reshape(-1, *[1] * (like.dim() - 2))
