"""Torch's second derivative of a convolution swaps batch and channels, and loops over the groups in turn.

As a bilinear layer it needs only the two kernels that training uses.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._rules import winograd
from gradserve_curvature._rules.bilinear import Bilinear
from gradserve_curvature._rules.layout import channels_last, entered, marked
from gradserve_curvature._rules.linear import Linear
from gradserve_curvature._rules.rule import Tensors, Wanted

Sizes = int | Sequence[int]


def convolution(
    function: Callable[..., Tensor],
    /,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor | None:
    if input.dim() != weight.dim():  # one sample without a batch
        return None
    with torch.no_grad():
        y = function(input, weight, bias, stride, padding, dilation, groups)
    kernel = weight.shape[2:]
    stride, dilation = _per_axis(stride, len(kernel)), _per_axis(dilation, len(kernel))
    if isinstance(padding, str):
        totals = [0 if padding == "valid" else d * (k - 1) for d, k in zip(dilation, kernel, strict=True)]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):  # "same" puts the odd one at the end
            input = F.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
    padding = _per_axis(padding, len(kernel))
    input = entered(input)
    if kernel == (1, 1) and stride != [1, 1]:  # which skips pixels, and those need not be kept
        input = F.pad(input, [padding[1]] * 2 + [padding[0]] * 2) if any(padding) else input
        input, stride, padding = _every(stride, input), [1, 1], [0, 0]
    if kernel == (1, 1) and groups == 1 and not any(padding):
        return marked(_Pointwise().attach(y, input, weight.flatten(1), bias))
    return marked(_Convolution(stride, padding, dilation, groups).attach(y, input, entered(weight), bias))


def small_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor | None:
    """`conv2d`, where Winograd's algorithm applies and pays."""
    if input.dim() != 4 or groups != 1 or not winograd.pays(input, weight):
        return None
    margin = int(padding == "same") if isinstance(padding, str) else padding
    if any(_per_axis(sizes, 2) != [1, 1] for sizes in (stride, margin, dilation)):
        return None
    with torch.no_grad():
        y = F.conv2d(input, weight, bias, padding=1)
    return marked(winograd.attach(y, entered(input), weight, bias))


def convolution_behind(image: Tensor) -> tuple[Bilinear, Tensors] | None:
    """The rule and its inputs, if `convolution` made this image."""
    node: Any = image.grad_fn
    rule = getattr(node, "rule", None)
    return (rule, node.saved_tensors) if isinstance(rule, _Convolution | _Pointwise) else None


def _per_axis(sizes: Sizes, axes: int) -> list[int]:
    given = [int(size) for size in sizes] if isinstance(sizes, Sequence) else [int(sizes)]
    return given * axes if len(given) == 1 else given


def _every(stride: list[int], image: Tensor) -> Tensor:
    """Sliced with the channels last, so that the gradient has them there too."""
    return image.permute(0, 2, 3, 1)[:, :: stride[0], :: stride[1]].contiguous().permute(0, 3, 1, 2)


@dataclass
class _Convolution(Bilinear):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def formula(self, *inputs: Tensor) -> Tensor:
        x, w, b = inputs
        return torch.convolution(x, w, b, self.stride, self.padding, self.dilation, False, self._zeros, self.groups)

    def prepared(self, g: Tensor) -> Tensor:
        return channels_last(g)

    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        x, w, _ = inputs
        gradients: Tensors = torch.ops.aten.convolution_backward(
            g, x, w, w.shape[:1], self.stride, self.padding, self.dilation, False, self._zeros, self.groups, wanted
        )
        return gradients

    @property
    def _zeros(self) -> list[int]:
        return [0] * len(self.stride)


class _Pointwise(Linear):
    """With the channels last, a 1×1 convolution is a linear layer on the pixels."""

    def formula(self, *inputs: Tensor) -> Tensor:
        x, w, b = inputs
        return super().formula(x.movedim(1, -1), w, b).movedim(-1, 1)

    def prepared(self, g: Tensor) -> Tensor:
        return channels_last(g)

    def added(self, y: Tensor, x: Tensor, w: Tensor) -> Tensor:
        super().added(y.movedim(1, -1), x.movedim(1, -1), w)
        return y

    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        x, w, b = inputs
        by_x, by_w, by_b = super().gradient(g.movedim(1, -1), (x.movedim(1, -1), w, b), constants, wanted)
        return None if by_x is None else by_x.movedim(-1, 1), by_w, by_b
