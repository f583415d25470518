"""Each sample's score against itself, which is high where the model had to learn the sample by heart."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from gradserve_curvature._attribution.attribution import approximation
from gradserve_curvature._attribution.gradients import GradientPasses
from gradserve_curvature._attribution.ranking import Ranking, Scores
from gradserve_curvature._kronecker.ekfac import EKFAC
from gradserve_curvature._kronecker.factors import Factors
from gradserve_curvature._kronecker.fitting import for_samples
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._samples.gradients import SampleGradients


@dataclass(frozen=True)
class SelfInfluenceResult:
    """What `self_influence` gives.

    Examples:
        >>> result = self_influence(DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse"))
        >>> most_suspect = result.scores.topk(3).indices
    """

    scores: Tensor
    """One for each sample, in the data set's order, on the CPU. None is negative."""
    damping: float
    approximation: str


def self_influence(
    of: DataLoss, *, factors: Factors | None = None, damping: float | None = None, resources: Resources | None = None
) -> SelfInfluenceResult:
    """∇ℓᵢ·(EKFAC + damping·I)⁻¹∇ℓᵢ = Σ (Vᵀ·Gᵢ·U)² / (Λ + damping) for each sample i. Wrong labels score high.

    Args:
        of: The loss over the training data.
        factors: From `factors`. Else they are fitted now.
        damping: By default a tenth of the mean eigenvalue.
        resources: The memory to plan for, and who is told of progress.

    Examples:
        >>> self_influence(DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse")).scores.shape
        torch.Size([8])
    """
    of, resources, ranking = for_samples(of), resources or Resources(), Ranking(None)
    ekfac = EKFAC(of, damping=damping, factors=factors, resources=resources)

    def take(gradients: SampleGradients) -> None:
        ranking.add(ekfac.blocks.inverse_squares(gradients, ekfac.damping)[None])

    add = partial(GradientPasses(of, resources).run, of, "batches scored", take)
    found = Scores(*resources.total("scores", ranking, add, ranking.result, is_last=True))
    return SelfInfluenceResult(found.values[0], ekfac.damping, approximation())
