"""Torch's losses before their reduction: a mean is Σ entries / Σ weights, over a batch or over one sample."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._loss.criteria import Criterion


def entries(criterion: Criterion, output: Tensor, target: Tensor) -> Tensor:
    """The loss with reduction="none", for a target that the criterion has already accepted."""
    if (in_chunks := criterion.in_chunks(output, target)) is not None:
        return in_chunks.of(output)
    takes_labels = _has_labels(criterion, target) or criterion.function in _MARGINS_OVER_LABELS
    target = target.long() if takes_labels else target.to(output.dtype)
    return criterion.function(output, target, reduction="none", **_options(criterion, output))


def entry_weights(criterion: Criterion, terms: Tensor, target: Tensor) -> Tensor:
    """What each of the entries `terms` adds to the count that the mean divides by."""
    options = _options(criterion, terms)
    weight = options.get("weight")
    if _has_labels(criterion, target):
        labels = target.long()
        scored: Tensor = labels != options.get("ignore_index", -100)
        return scored.to(terms.dtype) if weight is None else torch.take(weight, labels * scored) * scored
    if criterion.function in (F.mse_loss, F.l1_loss) and weight is not None:
        return torch.broadcast_to(weight, terms.shape)
    if criterion.reduction == "batchmean":
        return terms.new_ones(len(terms))
    return torch.ones_like(terms)


_MARGINS_OVER_LABELS = (F.multi_margin_loss, F.multilabel_margin_loss)


def _has_labels(criterion: Criterion, target: Tensor) -> bool:
    return criterion.function in (F.cross_entropy, F.nll_loss) and not target.is_floating_point()


def _options(criterion: Criterion, like: Tensor) -> dict[str, Any]:
    return {
        key: torch.as_tensor(option, dtype=like.dtype).detach().to(like.device)
        if key in ("weight", "pos_weight") and option is not None
        else option
        for key, option in criterion.options.items()
    }
