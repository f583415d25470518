"""Scores as J·u, where a row of J is the gradient of a sample's loss, or of one of its tokens' terms.

It costs one product for each direction u, whatever the layers are and however many rows there are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradserve_curvature._attribution.gradients import training_losses
from gradserve_curvature._attribution.ranking import Ranking
from gradserve_curvature._data.batches import in_data_set_order
from gradserve_curvature._data.labels import IGNORED_LABEL
from gradserve_curvature._data.sample_rows import by_sample, sample_count
from gradserve_curvature._errors import ModelError
from gradserve_curvature._linear.jacobian import Jacobian
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.named import CriterionLoss
from gradserve_curvature._loss.sample_criteria import entries, entry_weights
from gradserve_curvature._samples.losses import loss_by_sample
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.resuming import Bookmark
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._sweep.visiting import Stages, visit_batches
from gradserve_curvature._tensors.sums import widened


def add_sample_scores(
    of: DataLoss,
    u: Mapping[str, Tensor],
    audit: FunctionAudit,
    ranking: Ranking,
    progress: Stages | None,
    bookmark: Bookmark,
) -> None:
    """∇ℓᵢ·u for each sample i, in the data set's order, from one pass over the data."""
    of = loss_by_sample(of).variant(batches=in_data_set_order(of.batches))

    def visit(step: Step) -> None:
        ranking.add(_tangents(training_losses(of, step).values, step, audit, [[u[name] for name in of.parameters]]))

    visit_batches(of, visit, "batches scored", progress, order=2, bookmark=bookmark)


def require_tokens(of: DataLoss) -> CriterionLoss:
    if not isinstance(loss := of.batch_loss(), CriterionLoss):
        raise ModelError(
            "per='token' shares a sample's score among the terms of its loss, which only a named loss shows.",
            "Use loss='causal_lm', or 'cross_entropy' with a label for each token.",
        )
    return loss


def add_token_scores(
    of: DataLoss,
    directions: Sequence[Sequence[Tensor]],
    ranking: Ranking,
    progress: Stages | None,
    bookmark: Bookmark | None,
) -> None:
    """A token's score is that of its own term in the sample's loss, so a sample's tokens add up to its score."""
    loss, audit = require_tokens(of), FunctionAudit()

    def visit(step: Step) -> None:
        count, target = sample_count(step.batch), step.batch.target
        terms = entries(loss.criterion, step.output, target)
        weights = _by_token(entry_weights(loss.criterion, terms, target), count).sum(1, keepdim=True)
        terms = _by_token(terms, count) / (weights.where(weights != 0, 1) if loss.is_mean else 1)
        scores, labels = _tangents(terms, step, audit, directions), None
        if not target.is_floating_point() and target.numel() == terms.numel():
            labels = _by_token(target, count)
            labels = labels.where(labels != loss.criterion.options.get("ignore_index", IGNORED_LABEL), IGNORED_LABEL)
        if loss.shifts_labels and labels is not None:  # back to where the user has them. The last is never scored.
            scores, labels = scores.roll(1, -1), labels.roll(1, -1)
        ranking.add(scores, labels)

    visit_batches(loss_by_sample(of), visit, "batches scored", progress, order=2, bookmark=bookmark)


def _by_token(tensor: Tensor, count: int) -> Tensor:
    return tensor.reshape(1, -1) if count == 1 else by_sample(tensor, count, "loss").flatten(1)


def _tangents(values: Tensor, step: Step, audit: FunctionAudit, directions: Sequence[Sequence[Tensor]]) -> Tensor:
    jacobian = Jacobian([values], replace(step, loss=values.sum()), audit)
    tangents = []
    for direction in directions:
        parts = [part.reshape(x.shape).to(x) for part, x in zip(direction, step.variables, strict=True)]
        (tangent,) = jacobian.jvp(parts)
        tangents.append(widened(torch.zeros_like(values) if tangent is None else tangent))
    return torch.stack(tangents)
