"""A pass over the data that hands out each sample's gradient."""

from collections.abc import Callable

import torch

from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._samples.gradients import SampleGradients, Seed
from gradserve_curvature._samples.losses import SampleLosses, loss_by_sample, sample_losses, warn_unless_added_up
from gradserve_curvature._samples.proof import ProvenGradients
from gradserve_curvature._sweep.resuming import Bookmark
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._sweep.visiting import visit_batches

Values = Callable[[DataLoss, Step], SampleLosses]  # what is differentiated for each sample


def training_losses(of: DataLoss, step: Step) -> SampleLosses:
    losses = sample_losses(of, step)
    warn_unless_added_up(losses)
    return losses


class GradientPasses:
    """Passes that share one of these prove a graph only once."""

    def __init__(self, of: DataLoss, resources: Resources) -> None:
        self.proven, self._resources = ProvenGradients(of.model, of.parameters), resources

    def run(
        self,
        of: DataLoss,
        stage: str,
        take: Callable[[SampleGradients], None],
        bookmark: Bookmark | None = None,
        values: Values = training_losses,
    ) -> None:
        """`take` is given the samples in order, a batch or fewer at a time."""
        of = loss_by_sample(of)

        def visit(step: Step) -> None:
            losses = values(of, step)
            for part in losses.apart or [losses.values]:
                gradients = self.proven(Seed.of_losses(part), step.index)
                with torch.no_grad():
                    take(gradients)

        visit_batches(of, visit, stage, self._resources.progress, bookmark=bookmark)
