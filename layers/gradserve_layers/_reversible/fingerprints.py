"""A few numbers for each tensor that a block computes, which show how far a replay is from the first run.

The result of a user's block is projected as a whole, so an error anywhere in it shows. But a zero last layer gives the
same result whatever went before, and the gradient depends on that too. So the activations inside are sampled, which
costs the same at any size.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from gradserve_layers._reversible.accuracy import is_autocast

WIDTH = 61  # a prime, so that the rows of a projection do not line up with samples or channels
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Role(Enum):
    RESULT = auto()
    ACTIVATION = auto()  # saved for the backward pass, and differentiable
    CONSTANT = auto()  # saved too, but data or a mask, which may jump at the slightest drift


class Difference(NamedTuple):
    error: float  # relative; the root mean square where the original is zero
    size: float  # the root mean square of the original


def is_readable(tensor: Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return (
        is_plain and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested) and tensor.numel() > 0
    )


class Fingerprints:
    """Those of one call. Each is a vector of `WIDTH` numbers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._positions: dict[tuple[int, torch.device], Tensor] = {}
        self._weights: dict[tuple[int, torch.device, torch.dtype], Tensor] = {}
        self._originals = bytearray()

    def sample(self, tensor: Tensor) -> Tensor:
        key = (tensor.numel(), tensor.device)
        if (positions := self._positions.get(key)) is None:
            size = key[0]
            spread = [index % size if size <= WIDTH else int(index * GOLDEN_RATIO % 1 * size) for index in range(WIDTH)]
            positions = self._positions[key] = torch.tensor(spread, device=tensor.device)
        values = tensor.detach().take(positions)
        return values.real + values.imag if values.is_complex() else values

    def project(self, tensor: Tensor) -> Tensor:
        """Rows of the tensor times weights of mean 0 and variance 1, which keeps squared norms on average."""
        if tensor.numel() <= WIDTH:
            return self.sample(tensor)
        flat = tensor.detach()
        if flat.dtype not in (torch.float32, torch.float64):
            flat = torch.view_as_real(flat.resolve_conj()) if flat.is_complex() else flat.float()
        flat = flat.contiguous()
        columns = flat.numel() // WIDTH
        key = (columns, flat.device, flat.dtype)
        if (weights := self._weights.get(key)) is None:
            # The low digits of a sine are as good as random, and draw from no generator.
            steps = torch.arange(1, columns + 1, device=flat.device, dtype=flat.dtype)
            weights = self._weights[key] = steps.sin_().mul_(1e4).frac_().mul_(math.sqrt(3))
        rows = flat.as_strided((WIDTH, columns), (columns, 1))
        last = flat.as_strided((WIDTH,), (1,), int(flat.storage_offset()) + flat.numel() - WIDTH)  # what the rows miss
        if is_autocast(flat):
            return last.clone().addmv_(rows, weights)  # autocast passes by what works in place
        return torch.addmv(last, rows, weights)

    def keep(self, originals: Sequence[Tensor]) -> None:
        """In the host's memory, so that the device's does not grow with depth."""
        if originals:
            self._originals = bytearray(8 * WIDTH * len(originals))
            self._kept().copy_(self._on_host(originals))

    def compare(self, replayed: Sequence[Tensor]) -> list[Difference]:
        if not replayed:
            return []
        first, again = self._kept(), self._on_host(replayed).double()
        gap = (again - first).masked_fill_((again == first) | (again.isnan() & first.isnan()), 0)
        first = first.nan_to_num(0, 0, 0)
        largest = first.abs().amax(1, keepdim=True)
        unit = largest.masked_fill(largest == 0, 1)  # dividing by it keeps the squares in range
        gaps, sizes = ((rows / unit).square().mean(1).sqrt() for rows in (gap, first))
        errors = (gaps / sizes.masked_fill(sizes == 0, 1)).nan_to_num(math.inf, math.inf)
        return list(map(Difference, errors.tolist(), (sizes * unit[:, 0]).tolist()))

    def _kept(self) -> Tensor:
        return torch.frombuffer(self._originals, dtype=torch.float64).view(-1, WIDTH)

    def _on_host(self, rows: Sequence[Tensor]) -> Tensor:
        device = self._device
        with torch.autocast(device.type, enabled=False) if is_autocast(rows[0]) else nullcontext():
            return torch.stack([row if row.device == device else row.to(device) for row in rows]).cpu()
