"""One rule, run on the state as it needs to see it."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from gradserve_layers._deq.solvers.interface import Iterate, Rule


class Single:
    """A rule's inner products would not see a small scale beside a large one, so it gets each in its own units."""

    def __init__(self, make: Callable[[], Rule], *, as_one_system: bool) -> None:
        self._make, self._as_one_system = make, as_one_system
        self._rule = make()
        self._units: Tensor | None = None
        self.name = self._rule.name

    def step(self, at: Iterate) -> Tensor:
        if at.units is not self._units:  # its history is in the old ones
            self._rule, self._units = self._make(), at.units
        seen = at.as_one_system() if self._as_one_system else at
        if (units := seen.units) is None:
            return self._rule.step(seen).reshape_as(at.z)
        seen = replace(seen, z=seen.z / units, f=seen.f / units, r=seen.r / units)
        return (self._rule.step(seen) * units).reshape_as(at.z)

    def retreat(self) -> None:
        return None
