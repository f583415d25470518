"""A state of one or several tensors, as the one matrix that solvers work on."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor


class Layout:
    """One row for each sample. Parts that share no batch axis, such as a plain vector, make a single row."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.shapes = [part.shape for part in parts]
        self.dtypes = [part.dtype for part in parts]
        self.device = parts[0].device
        # Half precision is too coarse for a solver's own arithmetic.
        self.dtype = reduce(torch.promote_types, self.dtypes, torch.float32)
        batched = len({shape[:1] for shape in self.shapes}) == 1 and max(map(len, self.shapes)) > 1
        self._rows = max(self.shapes[0][0], 1) if batched else 1
        self.widths = tuple(shape.numel() // self._rows for shape in self.shapes)

    def join(self, parts: Sequence[Tensor | None]) -> Tensor:
        """None stands for zeros, as it does in autograd."""
        blocks = [
            torch.zeros(self._rows, width, dtype=self.dtype, device=self.device)
            if part is None
            else part.reshape(self._rows, width).to(self.dtype)
            for part, width in zip(parts, self.widths, strict=True)
        ]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)

    def split(self, matrix: Tensor) -> list[Tensor]:
        columns = pairwise(accumulate(self.widths, initial=0))
        blocks = zip((matrix[:, start:end] for start, end in columns), self.shapes, self.dtypes, strict=True)
        return [block.to(dtype).contiguous().view(shape) for block, shape, dtype in blocks]
