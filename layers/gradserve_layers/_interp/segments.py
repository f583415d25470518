"""The value on a segment, and its derivatives.

    t = (q - x₀) / (x₁ - x₀),   value = (1 - t) y₀ + t y₁,   slope = (y₁ - y₀) / (x₁ - x₀)
    d value = (1 - t) (dy₀ - slope dx₀) + t (dy₁ - slope dx₁) + slope dq

Every argument is a matrix with the same number of rows; `index` is each query's left knot.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from gradserve_layers._interp.blocks import row_blocks
from gradserve_layers._torch_internals import in_func_transform

FEWEST_QUERIES = 2**14  # below this, a Function's overhead outweighs what it saves


def on_segments(x: Tensor, y: Tensor, queries: Tensor, index: Tensor) -> Tensor:
    """Large inputs on the CPU are worked in blocks that stay in the cache, and keep little for the backward pass."""
    # torch.func would take a Function's `jvp` for a constant when it differentiates that again.
    if x.device.type == "cpu" and index.numel() >= FEWEST_QUERIES and not in_func_transform():
        value: Tensor = _InBlocks.apply(x, y, queries, index)  # type: ignore[no-untyped-call]
        return value
    (x0, x1), (y0, y1) = _ends(x, index), _ends(y, index)
    return torch.lerp(y0, y1, (queries - x0) / (x1 - x0))


def _ends(values: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    return values.gather(1, index), values[:, 1:].gather(1, index)


def _position_and_slope(x: Tensor, y: Tensor, queries: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    (x0, x1), (y0, y1) = _ends(x, index), _ends(y, index)
    width = x1 - x0
    return (queries - x0) / width, (y1 - y0) / width


class _InBlocks(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, queries: Tensor, index: Tensor) -> Tensor:
        value, t, slope = (x.new_empty(index.shape) for _ in range(3))
        for rows in row_blocks(len(index), max(index.shape[1], x.shape[1])):
            (x0, x1), (y0, y1) = _ends(x[rows], index[rows]), _ends(y[rows], index[rows])
            width = x1.sub_(x0)
            torch.div(torch.sub(queries[rows], x0, out=x0), width, out=t[rows])
            torch.lerp(y0, y1, t[rows], out=value[rows])
            torch.div(y1.sub_(y0), width, out=slope[rows])
        ctx.save_for_backward(x, y, queries, index, t, slope)
        ctx.save_for_forward(x, y, queries, index)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, queries, index, t, slope = ctx.saved_tensors
        wants_x, wants_y, wants_queries, _ = ctx.needs_input_grad
        if torch.is_grad_enabled() or any(unpack_dual(operand).tangent is not None for operand in (x, y, queries)):
            t, slope = _position_and_slope(x, y, queries, index)  # the saved ones have no derivatives

        def to_knots(weight: Tensor) -> Tensor:
            right = weight * t
            total = weight.new_zeros(x.shape).scatter_add_(1, index, weight - right)
            total[:, 1:].scatter_add_(1, index, right)
            return total

        along = grad * slope if wants_x or wants_queries else grad
        return (
            to_knots(along).neg_() if wants_x else None,
            to_knots(grad) if wants_y else None,
            along if wants_queries else None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dy: Tensor, dq: Tensor, _: None) -> Tensor:
        index = ctx.saved_tensors[3]
        t, slope = _position_and_slope(*ctx.saved_tensors[:4])
        return torch.lerp(*_ends(dy, index), t) + slope * (dq - torch.lerp(*_ends(dx, index), t))
