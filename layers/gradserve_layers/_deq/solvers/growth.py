"""Keeps Anderson acceleration away from unstable fixed points, to which it converges as readily as to stable ones.

Where the map is linear, any such method multiplies the error along an eigenvector by a polynomial p(λ) of its
eigenvalue. To reach an unstable point it must cancel a mode with λ > 1. So the same combinations are applied to test
modes with such λ, and a sample whose extrapolation would shrink one follows plain iteration instead. That also takes
it past the ghost of a fixed point that has just vanished, which traps any method that minimises the residual.
"""

import torch
from torch import Tensor

_RATES = (1.01, 1.03, 1.06, 1.1, 1.2, 1.35, 1.6, 2.0, 3.0)
_STEADY = 0.99  # the cosine between two steps
_LONGEST_STRIDE = 0.2  # of the state's norm


class GrowingModes:
    def __init__(self, rows: int, memory: int, period: int, like: Tensor) -> None:
        # In each remembered f(z), relative to their size after the last extrapolation.
        self._sizes = like.new_zeros(rows, memory, len(_RATES))
        self._after_plain_steps = like.new_tensor([[rate**steps for rate in _RATES] for steps in range(1, period + 1)])
        self._strides = like.new_zeros(rows)

    def allowed(self, alpha: Tensor, gram: Tensor, period: slice, residuals: Tensor) -> Tensor:
        """For each row, `alpha` if it lets the modes grow. `period` has the slots filled since the last call."""
        self._sizes[:, period] = self._after_plain_steps
        sizes = self._sizes[:, : alpha.shape[1]]
        combined = torch.bmm(alpha.unsqueeze(1), sizes)
        if not (grows := (combined >= 1).all(2)).all():
            alpha = torch.where(grows, alpha, self._onward(gram, period.stop - 1, residuals, ~grows[:, 0]))
            combined = torch.bmm(alpha.unsqueeze(1), sizes)
        self._sizes /= combined
        return alpha

    def _onward(self, gram: Tensor, latest: int, residuals: Tensor, is_refused: Tensor) -> Tensor:
        """A plain step, and more of the same while they keep their direction: past a ghost there may be hundreds."""
        before = latest - 1
        cosines = gram[:, latest, before] / (gram[:, latest, latest].sqrt() * gram[:, before, before].sqrt())
        is_steady = is_refused & (cosines > _STEADY)
        longer = torch.minimum(2 * self._strides + 2, _LONGEST_STRIDE / residuals.amax(1))
        rates = gram[:, latest, before] / gram[:, before, before]
        to_the_limit = rates / (1 - rates).clamp_min(0)  # the sum of all further steps, if they shrink
        self._strides = torch.where(is_steady, torch.minimum(longer, to_the_limit), self._strides)
        alpha = torch.zeros_like(gram[:, latest])
        alpha[:, before] = -self._strides * is_steady
        alpha[:, latest] = 1 - alpha[:, before]
        return alpha
