"""The marginal likelihood under the prior N(0, I/δ), from the eigenvalues λ of the likelihood's curvature.

log Z = log p(data | θ) − ½·Σ log(1 + λ/δ) − ½·δ·‖θ‖²  (MacKay, 1992, "Bayesian interpolation").
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from gradserve_curvature._errors import ModelError

_ENTRIES_AT_ONCE = 2**20
_MOST_STEPS = 200


@dataclass(frozen=True)
class Evidence:
    log_likelihood: float
    squared_norm: float  # ‖θ‖²
    eigenvalues: Sequence[Tensor]
    scale: float  # λ is each of them times this

    def log_marginal_likelihood(self, prior: float) -> float:
        occam = math.fsum(float(ratios.log1p_().sum()) for ratios in self._ratios(prior))
        return self.log_likelihood - (occam + prior * self.squared_norm) / 2

    def effective_parameters(self, prior: float) -> float:
        """γ = Σ λ/(λ + δ)."""
        return self._gamma_and_decline(prior)[0]

    def best_prior(self) -> float:
        """The one δ with γ = δ·‖θ‖². In log δ, the slope of log(γ/δ) lies between −2 and −1, so Newton converges."""
        if not self.squared_norm or not self.effective_parameters(1.0):
            zero = "curvature is" if self.squared_norm else "chosen weights are all"
            raise ModelError(
                f"The {zero} zero, so no prior maximises the marginal likelihood.",
                "Give prior_precision, or a trained model.",
            )
        prior = 1.0
        for _ in range(_MOST_STEPS):
            gamma, decline = self._gamma_and_decline(prior)
            step = math.log(gamma / (prior * self.squared_norm)) / (1 + decline / gamma)
            prior *= math.exp(step)
            if abs(step) < 1e-12:
                break
        return prior

    def _gamma_and_decline(self, prior: float) -> tuple[float, float]:
        """γ, and −dγ / d log δ."""
        gamma = decline = 0.0
        for ratios in self._ratios(prior):
            shares = ratios / (1 + ratios)
            gamma, decline = gamma + float(shares.sum()), decline + float((shares / (1 + ratios)).sum())
        return gamma, decline

    def _ratios(self, prior: float) -> Iterator[Tensor]:
        for block in self.eigenvalues:
            for part in block.reshape(-1).split(_ENTRIES_AT_ONCE):
                yield part.double() * (self.scale / prior)
