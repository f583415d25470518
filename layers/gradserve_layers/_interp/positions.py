"""Places on the x axis, whose differences are exact even for 64-bit integers, such as nanoseconds since 1970."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

EXACT_IN_FLOAT64 = 2**53
_LOW_BITS = 2**11 - 1  # without these, any 64-bit integer is a float64
_LARGEST_WHOLE = float(2**63 - 2**10)  # of the float64s that are an int64


def may_be_wide(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.uint64) and tensor.device.type != "mps"


def is_wide(tensor: Tensor) -> bool:
    """Whether float64 may round it."""
    return may_be_wide(tensor) and bool((tensor.double().abs() >= EXACT_IN_FLOAT64).any())


@dataclass(frozen=True)
class Positions:
    """Each is `coarse + rest`, where `rest` is what a float could not hold. `coarse` carries the derivatives."""

    coarse: Tensor
    rest: Tensor

    @classmethod
    def of(cls, given: Tensor, rounded: Tensor) -> "Positions":
        if not may_be_wide(given):
            return cls(rounded, torch.zeros_like(rounded))
        given = given.long()
        rest = torch.where(rounded.abs() >= EXACT_IN_FLOAT64, given.bitwise_and(_LOW_BITS), 0)
        return cls((given - rest).to(rounded.dtype) + (rounded - rounded.detach()), rest.to(rounded.dtype))

    def __sub__(self, other: "Positions") -> Tensor:
        return (self.coarse - other.coarse) + (self.rest - other.rest)

    def __getitem__(self, part: slice) -> "Positions":
        return self.map(lambda tensor: tensor[..., part])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Positions":
        return Positions(change(self.coarse), change(self.rest))

    def where(self, condition: Tensor, other: "Positions") -> "Positions":
        return Positions(self.coarse.where(condition, other.coarse), self.rest.where(condition, other.rest))

    def whole(self, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        coarse = rounding(self.coarse.detach()).nan_to_num().clamp(-(2.0**63), _LARGEST_WHOLE)
        return coarse.long() + self.rest.long()
