import torch
from torch import Tensor


def on_segments(x: Tensor, y: Tensor, xnew: Tensor, index: Tensor, batch: torch.Size) -> Tensor:
    x, y, index = (it.expand(*batch, -1) for it in (x, y, index))
    x0, x1, y0, y1 = (it.gather(-1, index) for it in (x, x[..., 1:], y, y[..., 1:]))
    return torch.lerp(y0, y1, (xnew - x0) / (x1 - x0))
