"""A 3×3 convolution on small, wide feature maps, by minimal filtering (Lavin and Gray, 2016).

Along one axis y = Aᵀ[(G·w) ⊙ (Bᵀ·x)], and an image takes the Kronecker products of those matrices. That is 4
multiplications for a pixel in place of 9, and a kept graph holds x, w and g already transformed. The entries are
0, ±1 and ±½, so it rounds about as the direct sum does.
"""

from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._rules.bilinear import Bilinear
from gradserve_curvature._rules.matrix_products import add_product, times
from gradserve_curvature._rules.rule import Tensors, Wanted

# Bᵀ, G and Aᵀ of F(2, 3), which gives two outputs from four inputs.
_TILE = (
    [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
    [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
    [[1, 1, 1, 0], [0, 1, -1, -1]],
)
# An axis of one or two pixels is mostly padding, and needs fewer multiplications still.
_SHORT = {
    1: ([[1]], [[0, 1, 0]], [[1]]),
    2: ([[1, 1], [0, 1], [1, 0]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]], [[1, 1, 0], [1, 0, 1]]),
}


def pays(x: Tensor, w: Tensor) -> bool:
    """The transforms are dense over the pixels, so the channels must outnumber those."""
    pixels = x.shape[2] * x.shape[3]
    return w.shape[2:] == (3, 3) and min(w.shape[:2]) >= max(32, 2 * pixels) and len(x) * pixels >= 32


def attach(y: Tensor, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
    """Give a graph to y, the convolution with stride 1 and padding 1.

    The values stay torch's: another rounding would move an exact zero across a ReLU's kink.
    """
    (samples, inputs, height, width), outputs = x.shape, len(w)
    (b1, g1, a1), (b2, g2, a2) = (_along(length, x.dtype, x.device) for length in (height, width))
    points = len(g1) * len(g2)
    bt, at = (torch.einsum("ish,jtw->ijsthw", *pair).reshape(-1, height * width) for pair in ((b1, b2), (a1, a2)))
    v = (bt @ x.permute(2, 3, 0, 1).reshape(height * width, -1)).view(points, -1, inputs)
    u = (torch.kron(g1, g2) @ w.reshape(-1, 9).T).view(points, outputs, inputs)
    m = _AtEachPoint().attach(v.new_zeros(points, v.shape[1], outputs), v, u, None)  # only linear steps follow
    graph = (at.T @ m.view(len(at), -1)).view(height, width, samples, outputs)
    graph = (graph if b is None else graph + b).permute(2, 3, 0, 1)
    result: Tensor = _WithValue.apply(graph, [y])  # type: ignore[no-untyped-call]
    return result


def _along(length: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Bᵀ, G and A for a whole axis. The first and last are indexed by point, tile and pixel."""
    bt, g, at = (torch.tensor(matrix, dtype=dtype, device=device) for matrix in _SHORT.get(length, _TILE))
    if length in _SHORT:
        return bt[:, None], g, at.T[:, None]
    padded = torch.nn.functional.pad(torch.eye(length, dtype=dtype, device=device), (0, 0, 1, 1 + length % 2))
    tiles = padded.unfold(0, 4, 2)
    return torch.einsum("pk,thk->pth", bt, tiles), g, torch.einsum("kp,thk->pth", at, tiles[..., 1:3])


class _AtEachPoint(Bilinear):
    """m[p] = v[p]·u[p]ᵀ"""

    def formula(self, *inputs: Tensor) -> Tensor:
        v, u, _ = inputs
        return times(v, u.mT)

    def added(self, y: Tensor, x: Tensor, w: Tensor) -> Tensor:
        return add_product(y, x, w.mT)

    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        v, u, _ = inputs
        return times(g, u) if wanted[0] else None, times(g.mT, v) if wanted[1] else None, None


class _WithValue(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, graph: Tensor, value: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, None]:
        return g, None
