"""Judges a derivative along one direction by central differences, which say how far they can be trusted.

A kink within a step puts the central difference off by just the gap between it and the one-sided ones, and rounding
shows as a change from one step to the next. So a derivative is wrong only if it is off by far more than both.
"""

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

STEPS = (1e-6, 1e-7, 1e-8, 1e-9)  # relative to the size of what is moved
COARSE_STEPS = (1e-4, 1e-3)  # for code that rounds to float32 out of our sight
ROUNDING = 1e-15
MARGIN = 20
UNDERFLOW = 1e-10  # a slope that a saturated function's own rounding can hide
BLUR = 1e-2  # differences that are further off than this confirm nothing


class Verdict(NamedTuple):
    outcome: Literal["right", "wrong", "unclear"]
    claimed: float
    measured: float

    def __str__(self) -> str:
        return f"along a random direction autograd gives {self.claimed:.6g}, and finite differences {self.measured:.6g}"

    @property
    def figures(self) -> dict[str, float]:
        return {"autograd": self.claimed, "finite_differences": self.measured}


def judge(
    value_at: Callable[[float], float], value: float, terms: Iterable[Tensor], tolerance: float, size: float = 0.0
) -> Verdict:
    """The `terms` add up to the claimed slope of `value_at` at 0. `size` is that of what `value` is a sum of."""
    sums = [(float(term.sum()), float(term.norm())) for term in terms]
    claimed, scale = sum(total for total, _ in sums), math.hypot(*(norm for _, norm in sums))
    allowed = tolerance * scale

    def difference(step: float) -> tuple[float, float]:
        ahead, behind = value_at(step), value_at(-step)
        return (ahead - behind) / (2 * step), abs((ahead - value) + (behind - value)) / (2 * step)

    def blur(step: float) -> float:
        return ROUNDING * max(size, abs(value)) / step

    def agrees(measured: float, step: float) -> bool:
        """Within the rounding of a large value, any small slope would."""
        if abs(claimed) < UNDERFLOW and (measured == 0 or abs(measured) <= blur(step)):
            return True
        return abs(measured - claimed) <= allowed + blur(step) and blur(step) <= BLUR * scale

    closest, last, last_gap = math.inf, math.nan, math.nan
    for step in STEPS:
        measured, gap = difference(step)
        error = abs(measured - claimed)
        if agrees(measured, step):
            return Verdict("right", claimed, measured)
        if error > allowed + MARGIN * (gap + last_gap / 10 + abs(measured - last) + blur(step)):
            may_be_rounded = measured == 0 or step < STEPS[1]
            coarse = [difference(coarse_step)[0] for coarse_step in COARSE_STEPS if may_be_rounded]
            if any(abs(estimate - claimed) < BLUR / 10 * error for estimate in coarse):
                return Verdict("right", claimed, measured)
            if not coarse or not math.isclose(*coarse, rel_tol=BLUR) or not coarse[0]:
                return Verdict("wrong", claimed, last)
            break  # there is a slope, which only the coarse steps see
        closest, last, last_gap = min(closest, error), measured, gap
    if closest <= BLUR / 10 * scale:
        return Verdict("right", claimed, last)
    (finer, _), (measured, gap) = map(difference, COARSE_STEPS)
    if any(
        agrees(estimate, step) or abs(estimate - claimed) <= BLUR / 10 * scale
        for estimate, step in zip((finer, measured), COARSE_STEPS, strict=True)
    ):
        return Verdict("right", claimed, measured)
    is_wrong = abs(measured - claimed) > allowed + MARGIN * (gap + abs(measured - finer) + blur(COARSE_STEPS[1]))
    return Verdict("wrong" if is_wrong else "unclear", claimed, measured)


def confirmed(trial: Callable[[int], Verdict]) -> Verdict:
    """Wrong only if two of three directions say so."""
    verdicts = []
    for attempt in range(3):
        verdicts.append(trial(attempt))
        wrong = [verdict for verdict in verdicts if verdict.outcome == "wrong"]
        if len(wrong) == 2:
            return wrong[0]
        if verdicts[-1].outcome == "right" and not wrong:
            return verdicts[-1]
    right = [verdict for verdict in verdicts if verdict.outcome == "right"]
    return right[0] if len(right) == 2 else verdicts[-1]._replace(outcome="unclear")


def products(a: Tensor, b: Tensor) -> Tensor:
    """The terms of the real inner product."""
    return (a.conj() * b).real


class Noise:
    """Random tensors that leave the model's own generators alone."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed % 2**63)

    def like(self, tensor: Tensor) -> Tensor:
        dtype = torch.complex64 if tensor.is_complex() else torch.float32
        return torch.randn(tensor.shape, dtype=dtype, generator=self._generator).to(tensor.device, tensor.dtype)

    def direction(self, tensor: Tensor) -> Tensor:
        return self.like(tensor) * magnitude(tensor) * tensor.isfinite()

    def near(self, tensor: Tensor) -> Tensor:
        """A point close by, with the same signs, that is on no kink or tie. A layer of zeros would also hide faults."""
        tensor, noise = tensor.detach(), self.like(tensor)
        from_zero = noise.abs() * magnitude(tensor) * (1e-3 if tensor.any() else 1e-2)
        return torch.where(tensor == 0, from_zero, tensor * (1 + 1e-4 * noise))


def magnitude(tensor: Tensor) -> float:
    """The mean size of its finite entries, or 1 for zeros."""
    sizes = tensor.detach().abs().nan_to_num(0.0, 0.0)
    return float(sizes.sum()) / max(sizes.numel(), 1) or 1.0
