"""Plain iteration, which converges where f is a contraction."""

from torch import Tensor

from gradserve_layers._deq.solvers.interface import Iterate


class FixedPoint:
    name = "fixed_point"

    def step(self, at: Iterate) -> Tensor:
        return at.f
