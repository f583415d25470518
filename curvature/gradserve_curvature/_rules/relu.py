"""ReLU is linear between its kinks. Torch's second derivative fills a tensor with zeros to say so, and adds it."""

from typing import Any

import torch
from torch import Tensor


def relu(input: Tensor, inplace: bool = False) -> Tensor | None:
    if inplace and (input.is_leaf or input._is_view()):
        return None
    result: Tensor = _ReLU.apply(input, inplace)
    return result


def relu_(input: Tensor) -> Tensor | None:
    return relu(input, inplace=True)


class _ReLU(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: bool) -> Tensor:
        if inplace:
            ctx.mark_dirty(x)
        y = x.relu_() if inplace else x.relu()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        return torch.ops.aten.threshold_backward(g, y.detach(), 0), None
