"""ReLU is linear between its kinks. Torch's second derivative fills a tensor with zeros to say so, and adds it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._rules.layout import channels_last, is_marked, marked
from gradserve_curvature._torch_internals import is_view, version_of


def relu(input: Tensor, inplace: bool = False) -> Tensor | None:
    if inplace and (input.is_leaf or is_view(input)):
        return None
    is_image = is_marked(input)
    y: Tensor = _ReLU.apply(input, inplace, is_image)  # type: ignore[no-untyped-call]
    if not is_image:
        return y
    node: Any = y.grad_fn
    node.kept_version = version_of(y)
    return marked(y)


def relu_(input: Tensor) -> Tensor | None:
    return relu(input, inplace=True)


class _ReLU(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: bool, is_image: bool) -> Tensor:
        if inplace:
            ctx.mark_dirty(x)
        y = x.relu_() if inplace else x.relu()
        kept = channels_last(y) if is_image else y
        ctx.is_image, ctx.kept = is_image, weakref.ref(kept)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(kept)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, None, None]:
        if g is None:
            return None, None, None
        (y,) = ctx.saved_tensors
        return torch.ops.aten.threshold_backward(channels_last(g) if ctx.is_image else g, y.detach(), 0), None, None
