"""A batch as the rows of a matrix, and rows in blocks whose intermediate results stay in the processor's cache."""

import torch
from torch import Tensor

BLOCK_ELEMENTS = 2**18


def as_rows(tensor: Tensor, batch: torch.Size) -> Tensor:
    if tensor.shape[:-1] != batch:
        tensor = tensor.expand(*batch, -1)
    return tensor if tensor.ndim == 2 else tensor.reshape(batch.numel(), tensor.shape[-1])


def row_blocks(rows: int, columns: int) -> list[slice]:
    height = max(1, BLOCK_ELEMENTS // max(1, columns))
    return [slice(start, start + height) for start in range(0, rows, height)]
