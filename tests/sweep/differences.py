"""Derivatives from values alone, by a polynomial through eight points on a line, with how far they can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_STEPS = np.array([-4.0, -3, -2, -1, 1, 2, 3, 4])  # not 0, where torch's own first derivative may be wrong
_POWERS = np.vander(_STEPS, 6, increasing=True)
_CAUTION = 100  # a kink on the line leaves a residual of over a hundredth of the error that it causes


@dataclass(frozen=True)
class Estimate:
    value: float
    doubt: float

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value + other.value, self.doubt + other.doubt)

    def __rmul__(self, factor: float) -> "Estimate":
        return Estimate(factor * self.value, abs(factor) * self.doubt)


def along_line(value_at: Callable[[float], float], step: float) -> tuple[Estimate, Estimate]:
    """The first and the second derivative at 0."""
    values = np.array([value_at(step * float(multiple)) for multiple in _STEPS])
    if not np.isfinite(values).all():
        return Estimate(0, np.inf), Estimate(0, np.inf)
    coefficients = np.linalg.lstsq(_POWERS, values)[0]
    noise = _CAUTION * np.abs(_POWERS @ coefficients - values).max() + 1e-14 * np.abs(values).max()
    return Estimate(coefficients[1] / step, noise / step), Estimate(2 * coefficients[2] / step**2, noise / step**2)
