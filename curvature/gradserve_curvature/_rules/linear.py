"""y = x·wᵀ + b, whose tangent's two terms are summed inside the matrix product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._rules.bilinear import Bilinear
from gradserve_curvature._rules.matrix_products import add_product, affine, times
from gradserve_curvature._rules.rule import Tensors, Wanted


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    # With a frozen weight torch does not keep the input, so a model is free to overwrite it.
    if not weight.requires_grad or weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    with torch.no_grad():
        y = F.linear(input, weight, bias)
    return Linear().attach(y, input.contiguous(), weight, bias)


class Linear(Bilinear):
    def formula(self, *inputs: Tensor) -> Tensor:
        return affine(*inputs)

    def prepared(self, g: Tensor) -> Tensor:
        return g.contiguous()

    def added(self, y: Tensor, x: Tensor, w: Tensor) -> Tensor:
        add_product(_rows(y), _rows(x), w.T)
        return y

    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        x, w, _ = inputs
        return (
            times(g, w) if wanted[0] else None,
            times(_rows(g).T, _rows(x)) if wanted[1] else None,
            _rows(g).sum(0) if wanted[2] else None,
        )


def _rows(tensor: Tensor) -> Tensor:
    return tensor.view(-1, tensor.shape[-1])
