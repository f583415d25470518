"""A convolution and the eval-mode BatchNorm after it are one convolution, with scaled weights.

Going back through that one spares every pass over the image that the norm would make. But it skips the convolution's
output, whose gradient the model may yet ask for or change. So the graph has both ways, and a backward pass takes one.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._rules.convolution import convolution_behind
from gradserve_curvature._rules.layout import marked
from gradserve_curvature._torch_internals import will_run

# Scaling the weights takes a few passes over them, so the image must be so many times as large.
_LEAST_IMAGE_TO_WEIGHTS = 3


@dataclass
class Folding:
    """What one forward pass has done that bears on it."""

    latest: weakref.ref[Tensor] | None = None  # a convolution's output, if nothing has had the chance to write to it
    has_touched_the_graph: bool = False


def with_folded_way(
    folding: Folding, y: Tensor, image: Tensor, mean: Tensor, scale: Tensor, shift: Tensor | None
) -> Tensor:
    """y = (image − mean)·scale + shift, which has its plain graph."""
    if folding.latest is None or folding.latest() is not image or (found := convolution_behind(image)) is None:
        return y
    rule, (x, w, b) = found
    if not w.requires_grad or image.numel() < _LEAST_IMAGE_TO_WEIGHTS * w.numel():
        return y
    offset = (-mean if b is None else b - mean) * scale
    scaled = w * scale.view(-1, *[1] * (w.dim() - 1))
    folded = rule.attach(y.detach(), x, scaled, offset if shift is None else offset + shift)
    product: Any = scaled.grad_fn
    either: Tensor = _EitherWay.apply(y, folded, folding, product.next_functions[0][0])  # type: ignore[no-untyped-call]
    return marked(either)


class _EitherWay(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, plain: Tensor, folded: Tensor, folding: Folding, weights_node: Any) -> Tensor:
        ctx.folding, ctx.weights_node = folding, weights_node
        ctx.set_materialize_grads(False)
        return plain.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        # Folded, the norm's own gradient needs that of the weights, which pays only if that is wanted anyway.
        if ctx.folding.has_touched_the_graph or not will_run(ctx.weights_node):
            return g, None, None, None
        return None, g, None, None
