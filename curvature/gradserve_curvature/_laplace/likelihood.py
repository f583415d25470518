"""The likelihood of which a loss is the negative logarithm."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._errors import ModelError
from gradserve_curvature._loss.criteria import Criterion
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.named import CriterionLoss

_OF_LABELS = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits)


@dataclass(frozen=True)
class Likelihood:
    criterion: Criterion
    noise: float | None  # the standard deviation of a Gaussian

    @classmethod
    def of(cls, of: DataLoss, noise: float | None) -> "Likelihood":
        loss = of.batch_loss()
        if not isinstance(loss, CriterionLoss) or loss.criterion.function not in (F.mse_loss, *_OF_LABELS):
            raise ModelError(
                "A Laplace approximation needs a likelihood, and this loss is not known to be one.",
                "Name the loss: 'cross_entropy', 'causal_lm', 'nll', 'bce_with_logits' or 'mse'. "
                "Leave weight decay out of it: that is the prior.",
            )
        if loss.criterion.function is F.mse_loss:
            return cls(loss.criterion, 1.0 if noise is None else noise)
        if noise is not None:
            raise ModelError("noise applies only to the loss 'mse'.", "Leave it out.", option="noise")
        return cls(loss.criterion, None)

    def scale(self, count: float) -> float:
        """What turns the mean loss over `count` labels, or its GGN, into that of the summed negative log-likelihood."""
        return count if self.noise is None else count / (2 * self.noise**2)

    def logarithm(self, mean_loss: float, count: float) -> float:
        normaliser = 0.0 if self.noise is None else count * math.log(self.noise * math.sqrt(2 * math.pi))
        return -self.scale(count) * mean_loss - normaliser

    def probabilities(self, mean: Tensor, variance: Tensor) -> Tensor | None:
        """By the probit approximation (MacKay, 1992, "The evidence framework applied to classification networks")."""
        if self.noise is not None:
            return None
        logits = mean / (1 + math.pi / 8 * variance).sqrt()
        if self.criterion.function is F.binary_cross_entropy_with_logits:
            return logits.sigmoid()
        axis = self.criterion.class_axis
        return logits.softmax(min(1, mean.ndim - 1) if axis is None else axis)
