import torch
from torch import Tensor


def count_at_most(knots: Tensor, queries: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(knots.shape[:-1], queries.shape[:-1])
    return torch.searchsorted(knots.expand(*batch, -1).contiguous(), queries.expand(*batch, -1).contiguous(), right=True)
