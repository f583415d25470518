"""The GGN's diagonal as a sum of squares of samples' gradients: EKFAC with no change of basis."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradserve_curvature._errors import ModelError
from gradserve_curvature._estimators.products import check_count
from gradserve_curvature._kronecker.columns import column_count
from gradserve_curvature._kronecker.fitting import Effort, Fit, for_samples, on_first_batch
from gradserve_curvature._kronecker.probes import Probes
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.named import CriterionLoss
from gradserve_curvature._matrices.ggn import with_output_apart
from gradserve_curvature._samples.proof import ProvenGradients
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._sweep.visiting import visit_batches
from gradserve_curvature._sweep.widening import narrowest_behind
from gradserve_curvature._tensors.dtypes import is_narrower
from gradserve_curvature._tensors.trees import leaves


@dataclass(frozen=True)
class GGNDiagonal:
    """What `ggn_diagonal` gives.

    Examples:
        >>> ggn_diagonal(DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse")).is_exact
        True
    """

    diagonal: dict[str, Tensor]
    """On the CPU. If the loss is convex in the model's output, no entry is negative."""
    passes: int
    """The backward passes for each batch."""
    is_exact: bool
    loss: float
    loss_weight: float | None


def ggn_diagonal(of: DataLoss, *, max_passes: int = 100, resources: Resources | None = None) -> GGNDiagonal:
    """The GGN's diagonal, exactly, by a backward pass for each of a sample's outputs. It covers what `factors` does.

    Args:
        of: The loss over the data.
        max_passes: With more outputs than this, so many random probes give an unbiased estimate.
        resources: The memory to plan for, and who is told of progress.

    Examples:
        >>> ggn_diagonal(DataLoss(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse")).passes
        2
    """
    check_count("max_passes", max_passes)
    of = with_output_apart(for_samples(of), "The GGN")
    fit = Fit(of, of, resources or Resources(), Effort(rotates=False, most_columns=max_passes, probes=max_passes))
    fitted = fit.run()
    flat = {name: part for held in fitted.blocks for name, part in held.block.split(held.eigenvalues[None]).items()}
    diagonal = {name: flat[name].reshape(parameter.shape) for name, parameter in of.parameters.items()}
    return GGNDiagonal(diagonal, min(fit.columns, max_passes), fit.columns <= max_passes, fitted.loss, fit.loss_weight)


def ggn_diagonal_if_better(of: DataLoss, max_passes: int, resources: Resources) -> GGNDiagonal | None:
    """None where products of the matrix serve better: they are exact for few parameters, and take any model."""
    if (columns := exact_passes(of)) is None:
        return None
    size, is_convex = sum(map(torch.numel, of.parameters.values())), isinstance(of.batch_loss(), CriterionLoss)
    if columns > max_passes and (size <= max_passes or not is_convex):  # probes would miss negative curvature
        return None
    return unless_refused(of, max_passes, resources)


def unless_refused(of: DataLoss, max_passes: int, resources: Resources) -> GGNDiagonal | None:
    """A later batch may take a path through the model that no formula covers."""
    try:
        return ggn_diagonal(of, max_passes=max_passes, resources=resources)
    except ModelError as error:
        if resources.division.group is None:
            return None
        # The other processes know nothing of it, and cannot turn back.
        hint = "Leave devices out, or send that batch first" if "batch" in error.details else "Leave devices out"
        raise ModelError(error.message, f"{hint}: the job then uses products of the matrix.", **error.details) from None


def exact_passes(of: DataLoss, most: float = math.inf) -> int | None:
    """What the exact diagonal takes on the first batch. None if over `most`, or not to be had to float32's digits."""
    counts: list[int | None] = []

    def try_batch(step: Step) -> None:
        dtypes = [narrowest_behind(output) for _, output in leaves(step.output) if output.requires_grad]
        count = column_count(step)
        is_possible = count <= most and not any(is_narrower(dtype, torch.float32) for dtype in dtypes)
        if is_possible:
            ProvenGradients(of.model, of.parameters)(Probes(of, 0)(step), step.index)
        counts.append(count if is_possible else None)

    try:
        of = with_output_apart(for_samples(of), "The GGN")
        visit_batches(on_first_batch(of), try_batch, "", None)
    except ModelError:
        return None
    return counts[0] if counts else None
