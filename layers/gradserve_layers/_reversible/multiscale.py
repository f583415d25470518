"""Blocks for a flow that sets parts of its tensor aside as it goes (Dinh et al. 2017, arXiv:1605.08803)."""

from typing import Any

import torch
from torch import Tensor, nn

from gradserve_layers._errors import InputError


class SplitOff(nn.Module):
    """Sets the last `size` entries along `dim` aside, by default half: (x, *aside) becomes (rest, *aside, part).

    Args:
        size: How many entries to set aside. By default, half.
        dim: The axis to split.

    Examples:
        >>> [part.shape[1] for part in SplitOff(2)(torch.randn(5, 8))]
        [6, 2]
    """

    def __init__(self, size: int | None = None, dim: int = 1) -> None:
        super().__init__()
        self.size, self.dim = size, dim

    def forward(self, x: Any, /, *_args: Any, logdet: bool = False, **_kwargs: Any) -> Any:
        first, *aside = parts_of(x)
        length = first.shape[self.dim] if -first.dim() <= self.dim < first.dim() else 0
        size = length // 2 if self.size is None else self.size
        if not 0 < size < length:
            raise InputError(
                f"SplitOff cannot take {size} entries along dim={self.dim} from shape {tuple(first.shape)}.",
                "Give it the `dim` of the features, and a `size` that leaves at least one of them.",
                layer=self,
            )
        rest, part = first.split([length - size, size], self.dim)
        y = (rest, *aside, part)
        return (y, no_volume_change(first)) if logdet else y

    def inverse(self, y: Any, /, *_args: Any, logdet: bool = False, **_kwargs: Any) -> Any:
        rest, *aside = parts_of(y)
        if not aside:
            hint = "Pass the whole output of the forward direction, as one tuple."
            raise InputError("The inverse of SplitOff got no part to put back.", hint, layer=self)
        first = torch.cat([rest, aside.pop()], self.dim)
        x = (first, *aside) if aside else first
        return (x, no_volume_change(first)) if logdet else x

    def extra_repr(self) -> str:
        return f"size={self.size}, dim={self.dim}"


class OnFirst(nn.Module):
    """Applies a block of one tensor to the first of several. The others pass by, as they pass a coupling.

    Args:
        block: A module of one tensor, with an `inverse` method.

    Examples:
        >>> block = AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2))
        >>> net = Reversible(SplitOff(2), OnFirst(block))
        >>> [part.shape[1] for part in net(torch.randn(5, 6))]
        [4, 2]
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        if not isinstance(block, nn.Module) or not callable(getattr(block, "inverse", None)):
            hint = "Give it one, or for a sequence of invertible blocks pass Reversible(*blocks)."
            raise InputError(f"OnFirst got a {type(block).__name__}, not a module with an `inverse` method.", hint)
        self.block = block

    def forward(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return on_first(self.block, x, args, kwargs)

    def inverse(self, y: Any, /, *args: Any, **kwargs: Any) -> Any:
        return on_first(self.block.inverse, y, args, kwargs)


def on_first(direction: Any, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first, *aside = parts_of(x)
    result = direction(first, *args, **kwargs)
    if not aside:
        return result
    return ((result[0], *aside), result[1]) if kwargs.get("logdet") else (result, *aside)


def parts_of(x: Any) -> list[Tensor]:
    return list(x) if isinstance(x, tuple | list) else [x]


def no_volume_change(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape[:1] if x.dim() > 1 else ())
