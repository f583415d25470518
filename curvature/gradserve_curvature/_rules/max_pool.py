"""Once its winners are known, max pooling only gathers them, which can be done with the channels last."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._rules.layout import entered, is_marked, marked


def max_pool2d(input: Tensor, *sizes: Any, return_indices: bool = False, **options: Any) -> Tensor | None:
    if return_indices or len(sizes) > 5 or not is_marked(input) or not input.is_contiguous():
        return None
    y, winners = F.max_pool2d_with_indices(input.detach(), *sizes, **options)
    if y.stride() != y.new_empty(y.shape).stride():
        return None
    pixels = entered(input).permute(0, 2, 3, 1).flatten(1, 2)
    gathered = pixels.gather(1, winners.flatten(2).mT.contiguous())
    return marked(y.copy_(gathered.unflatten(1, y.shape[2:]).permute(0, 3, 1, 2)))
