"""`exact=True`: the streams are integer multiples of a small unit, so (x + f) − f is x, bit for bit.

The idea is that of Maclaurin et al. 2015 (arXiv:1502.03492). Derivatives pass straight through the rounding.
"""

import math
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from gradserve_layers._errors import InputError, InversionError, NonFiniteError
from gradserve_layers._reversible.half_steps import AdditiveStep
from gradserve_layers._reversible.steps import Applied, Call, Replay, State, Step

LARGEST_COUNT = 2.0**62
_GRIDS: "weakref.WeakSet[Grid]" = weakref.WeakSet()  # each lives as long as the graph of its call


def awaits_exact_replay() -> bool:
    """Whether the graph of a `Reversible` with `exact=True` is alive in this process.

    Its backward pass must round as its forward pass did, so leave the number of threads alone meanwhile.

    Examples:
        >>> block = AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2))
        >>> y = Reversible(block, exact=True)(torch.randn(5, 4))
        >>> awaits_exact_replay()
        True
    """
    return bool(_GRIDS)


class Grid:
    """The 64-bit fixed-point format of one call, chosen from its input."""

    def __init__(self, x: Tensor, call: Call) -> None:
        if not x.is_floating_point():
            hint = "Convert the input, or leave `exact` off."
            raise InputError(f"exact=True needs a floating-point input, not {x.dtype}.", hint, layer=call.layer)
        largest = float(magnitude(x))
        if not math.isfinite(largest):
            hint = "Look at the data and at the layers before this one."
            raise NonFiniteError("The input of Reversible holds NaN or infinity.", hint, layer=call.layer)
        # Blocks add terms of order 1 even to a small input, so only a tiny one gets a finer unit.
        scale = max(largest, min(1.0, 1024 * largest)) or 1.0
        self.wide = torch.promote_types(x.dtype, torch.float32)
        digits = 48 if self.wide == torch.float64 else 40
        self.unit = max(2.0 ** (math.ceil(math.log2(scale)) - digits), torch.finfo(self.wide).tiny)
        self._peaks: list[tuple[Step, Tensor]] = []
        _GRIDS.add(self)

    def counts(self, x: Tensor) -> Tensor:
        return (x.detach().to(self.wide) * (1 / self.unit)).round_().long()

    def values(self, counts: Tensor, dtype: torch.dtype) -> Tensor:
        return counts.to(self.wide).mul_(self.unit).to(dtype)

    def overwrite(self, x: Tensor, counts: Tensor) -> Tensor:
        """Give the fresh tensor `x` the value of `counts`, and leave it its derivatives."""
        if x.dtype == self.wide:
            x.detach().copy_(counts).mul_(self.unit)
        else:
            x.detach().copy_(self.values(counts, x.dtype))
        return x

    def snap(self, state: State) -> State:
        x, *others = state.values
        counts = self.counts(x)
        return State((self.overwrite(x.clone(), counts), *others), (counts,), state.nesting)

    def watch(self, step: Step, x: Tensor) -> None:
        self._peaks.append((step, magnitude(x)))

    def check_range(self) -> None:
        """Once for the whole call, so that the device is waited for once."""
        watched, self._peaks = self._peaks, []
        peaks = torch.stack([peak for _, peak in watched]).tolist() if watched else []
        limit = LARGEST_COUNT * self.unit
        for (step, _), peak in zip(watched, peaks, strict=True):
            if not math.isfinite(peak):
                raise non_finite(step)
            if peak >= limit:
                raise InversionError(
                    f"The output of {step.where} reaches {peak:.3g}, and exact=True has room for {limit:.3g}.",
                    "The range follows the size of the input. Normalise the input or the blocks, or leave `exact` off.",
                    layer=step.call.layer,
                    block=step.block,
                    error=peak / limit,
                    tol=1.0,
                )


def magnitude(x: Tensor) -> Tensor:
    if not x.numel():
        return x.new_zeros(())
    low, high = x.detach().aminmax()
    return torch.maximum(-low, high)


def non_finite(step: Step) -> NonFiniteError:
    return NonFiniteError(
        f"The output of {step.where} holds NaN or infinity, so its input cannot be rebuilt.",
        "Check the block's weights, lower the learning rate, or bound an affine coupling's log_scale with tanh.",
        layer=step.call.layer,
        block=step.block,
    )


@dataclass(slots=True)
class ExactStep(AdditiveStep):
    """y = x + round(f(other))"""

    grid: Grid

    def apply(self, state: State) -> Applied:
        x, shift = state.values[self.target], self.shift(state)
        sign = -1 if self.call.inverse else 1
        y = x.add(shift, alpha=sign).to(x.dtype)
        self.grid.watch(self, y)
        counts = state.counts[self.target].add(self.grid.counts(shift), alpha=sign)
        return self.with_target(state, self.grid.overwrite(y, counts), counts), None

    def undo(self, state: State, replay: Replay) -> State:
        with replay.recording():
            shift = self.evaluate_again(state, replay)
        counts = state.counts[self.target].add(self.grid.counts(shift), alpha=1 if self.call.inverse else -1)
        return self.with_target(state, self.grid.values(counts, state.values[self.target].dtype), counts)
