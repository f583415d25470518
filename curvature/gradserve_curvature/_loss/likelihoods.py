"""Labels drawn from the distribution that a loss is the negative log-likelihood of.

For a summed loss with Hessian H by the output, each function here gives the gradient s by the output at a drawn
label, scaled so that E[s] = 0 and E[s·sᵀ] = H. The weights in H are those of the true labels, so ignored labels stay
ignored. The numbers come from the CPU's generator in float64, so that every device and dtype draws the same labels.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._errors import DataError, ModelError
from gradserve_curvature._loss.criteria import Criterion
from gradserve_curvature._loss.large_logits import are_large, chunks_of
from gradserve_curvature._loss.sample_criteria import entries, entry_weights

Draw = Callable[[Criterion, Tensor, Tensor], Tensor]  # of the criterion, the output and the true target


def root_of_class_weights(criterion: Criterion, output: Tensor, target: Tensor) -> Tensor:
    """√a, where H = a·(diag p - p·pᵀ) at each position. Its loss is a·log C if all C classes are equally likely."""
    axis = min(1, output.ndim - 1)
    if not target.is_floating_point() and criterion.options.get("weight") is None:  # with no tensor like the output
        return entry_weights(criterion, output.select(axis, 0), target)
    logarithm = math.log(output.shape[axis])
    return _root(entries(criterion, torch.full_like(output, -logarithm), target) / (logarithm or 1.0))


def _categorical(criterion: Criterion, output: Tensor, target: Tensor) -> Tensor:
    axis = min(1, output.ndim - 1)
    classes, s, roots = output.shape[axis], output.softmax(axis), root_of_class_weights(criterion, output, target)
    uniform = _like(torch.rand, roots).unsqueeze(axis)
    for rows in chunks_of(output) if are_large(output) else [slice(None)]:
        cumulative = s[rows].cumsum(axis)
        threshold = uniform[rows] * cumulative.narrow(axis, classes - 1, 1)
        labels = (cumulative < threshold).sum(axis, keepdim=True).clamp_(max=classes - 1)
        s[rows].scatter_add_(axis, labels, torch.full_like(threshold, -1.0))
    return s.mul_(roots.unsqueeze(axis))


def _categorical_by_logarithms(criterion: Criterion, output: Tensor, target: Tensor) -> Tensor:
    totals = output.logsumexp(min(1, output.ndim - 1))
    if totals.numel() and float(totals.abs().max()) > 0.05:  # bfloat16 rounds by less
        raise ModelError(
            "With 'nll' the output must be log-probabilities, but the probabilities of one label add up to "
            f"{float(totals.flatten()[totals.abs().argmax()].exp()):.3g}.",
            "End the model with log_softmax over axis 1, or give it the loss 'cross_entropy'.",
        )
    return _categorical(criterion, output, target)


def _bernoulli(criterion: Criterion, output: Tensor, target: Tensor) -> Tensor:
    """H = a·p·(1 - p) for each entry, whose loss is a·log 2 at a logit of 0."""
    p, a = output.sigmoid(), entries(criterion, torch.zeros_like(output), target) / math.log(2)
    return _root(a) * (p - (_like(torch.rand, p) < p).to(p.dtype))


def _gaussian(criterion: Criterion, output: Tensor, _target: Tensor) -> Tensor:
    """H = 2a for each entry, whose loss is a at an error of 1."""
    a = entries(criterion, torch.ones_like(output), torch.zeros_like(output))
    return _root(2 * a) * _like(torch.randn, output)


DRAWS: dict[Callable[..., Tensor], Draw] = {
    F.cross_entropy: _categorical,
    F.nll_loss: _categorical_by_logarithms,
    F.binary_cross_entropy_with_logits: _bernoulli,
    F.mse_loss: _gaussian,
}


def _like(random: Callable[..., Tensor], tensor: Tensor) -> Tensor:
    return random(tensor.shape, dtype=torch.float64, device="cpu").to(tensor.dtype).to(tensor.device)


def _root(weights: Tensor) -> Tensor:
    if bool((weights < 0).any()):
        raise DataError(
            "The loss gives some labels a negative weight, so it is not a likelihood.",
            "Check the loss's weights, and that targets which are probabilities lie between 0 and 1.",
        )
    return weights.sqrt()
