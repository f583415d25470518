"""Each sample's own loss ℓᵢ, which is what the loss gives for a batch of that sample alone, and its weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from gradserve_curvature._autograd.graphs import custom_nodes, differentiate, is_reentrant_checkpoint
from gradserve_curvature._data.cut_trial import MOST_CUTS, Tolerance, may_come_from_cutting
from gradserve_curvature._data.sample_rows import by_sample, sample_count, samples_of
from gradserve_curvature._errors import ModelError, NonFiniteError, UnsplittableError, warn
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.named import CriterionLoss, OutputProduct, OutputSum, Term
from gradserve_curvature._loss.own import FunctionLoss
from gradserve_curvature._loss.sample_criteria import entries, entry_weights
from gradserve_curvature._samples.one_by_one import alone, cuts_into_samples, tolerance_of
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._sweep.widening import narrowest_behind
from gradserve_curvature._tensors.sums import WeightedSums, widened
from gradserve_curvature._tensors.trees import leaves


@dataclass(frozen=True)
class SampleLosses:
    values: Tensor
    """ℓᵢ, with its graph."""
    shares: Tensor
    """The batch's loss is Σ shareᵢ·ℓᵢ: a share is wᵢ / Σ wⱼ in a mean, and 1 in a sum."""
    adds_up: bool = True
    """False if a loss of the user's own turned out not to be that sum, so that the shares are a guess."""
    apart: Sequence[Tensor] | None = None
    """The same values, if each comes from a forward pass of its own."""


def loss_by_sample(of: DataLoss) -> DataLoss:
    """The same loss, whose steps hold the output and the target as they were before a loss of the user's read them."""
    return of.variant(forks_output=False, loss_reads_copies=True)


def sample_losses(of: DataLoss, step: Step) -> SampleLosses:
    """For a step of a `loss_by_sample`."""
    loss, count = of.batch_loss(), sample_count(step.batch)
    if count < 2:
        return SampleLosses(step.loss.expand(count), step.loss.new_ones(count))
    if isinstance(loss, CriterionLoss):
        return _of_criterion(loss, step, count)
    if isinstance(loss, OutputSum | OutputProduct):
        return _of_linear_loss(loss, step, count)
    if isinstance(loss, FunctionLoss):
        return _of_function(of, loss, step, count)
    return _one_at_a_time(of, step, count)


def warn_unless_added_up(losses: SampleLosses) -> None:
    if not losses.adds_up:
        warn(
            "samples_interact",
            "A batch's loss is not the plain mean (or, with reduction='sum', the sum) of its samples' own losses: it "
            "weighs the samples unequally, or mixes them. Each result is that of the loss of one sample alone.",
        )


def _of_criterion(loss: CriterionLoss, step: Step, count: int) -> SampleLosses:
    output, target = step.output, step.batch.target
    by_sample(output, count, "output")
    terms = entries(loss.criterion, output, target)
    sums = by_sample(terms, count, "loss").flatten(1).sum(1)
    if not loss.is_mean:
        return SampleLosses(sums, torch.ones_like(sums))
    weights = by_sample(entry_weights(loss.criterion, terms, target), count, "loss").flatten(1).sum(1)
    divisors = weights.where(weights != 0, 1)  # with nothing to divide by, a loss is its sum
    return SampleLosses(sums / divisors, weights / (weights.sum().item() or 1.0))


def _of_linear_loss(loss: OutputSum | OutputProduct, step: Step, count: int) -> SampleLosses:
    parts = step.output
    if isinstance(loss, OutputProduct):
        parts = {path: parts[path] * cotangent.to(parts[path].dtype) for path, cotangent in leaves(step.batch.target)}
    sums = torch.stack([by_sample(part, count, "output").flatten(1).sum(1) for part in parts.values()]).sum(0)
    return SampleLosses(sums, torch.ones_like(sums))


def _of_function(of: DataLoss, loss: FunctionLoss, step: Step, count: int) -> SampleLosses:
    pairs = zip(samples_of(step.output, count), samples_of(step.batch.target, count), strict=True)
    try:
        with loss.reader.running():
            values = torch.stack([loss.loss(output, target).reshape(()) for output, target in pairs])
    except Exception as error:
        if not may_come_from_cutting(error):
            raise
        raise ModelError(
            f"The loss does not run on one sample's rows of the output and the target ({_said(error)}).",
            "Put the samples on axis 0 of both, and let the loss take a batch of one: squeeze(-1), not squeeze().",
        ) from error
    if faulty := (~values.isfinite()).nonzero().flatten().tolist():
        raise NonFiniteError(
            f"The loss of a batch is finite, but that of its sample {faulty[0]} alone is {values[faulty[0]].item()}.",
            "Let the loss return 0 for a sample with nothing to score, or name the loss and give it ignore_index.",
            sample=faulty[0],
        )
    shares = torch.full_like(values, 0.0 if _weighs_nothing(loss.is_mean, step) else 1 / count if loss.is_mean else 1.0)
    tolerance = _tolerance(of, step)
    adds_up = _add_up(step, values, shares, tolerance) and _add_up_in_the_output(step, values, shares, tolerance)
    return SampleLosses(values, shares, adds_up)


def _one_at_a_time(of: DataLoss, step: Step, count: int) -> SampleLosses:
    """Only the batch has a loss. Samples that run alone stand for its own if their losses add up to it."""
    is_mean, reasons = of.batch_loss().is_mean, []
    for cut in islice(cuts_into_samples(step, count), MOST_CUTS):
        try:
            terms = list(alone(of, step, cut))
        except UnsplittableError as error:
            reasons = [error.reason]
            break
        except Exception as error:
            if not may_come_from_cutting(error):
                raise
            reasons.append(f"a sample does not run on its own ({_said(error)})")
            continue
        losses = _joined(terms, is_mean)
        if _weighs_nothing(is_mean, step):
            return replace(losses, shares=torch.zeros_like(losses.shares))
        tolerance = _tolerance(of, step)
        adds_up = _add_up(step, losses.values, losses.shares, tolerance)
        if adds_up and not _add_up_by_chance(of, step, losses, tolerance):
            return losses
        reasons.insert(0, "their losses do not add up to the batch's, which mixes samples or weighs them unequally")
    raise ModelError(
        f"Only a whole batch has a loss here, and its samples cannot be run one at a time: "
        f"{reasons[0] if reasons else 'its tensors have no common first axis'}.",
        "Give a named loss or loss(output, target), which reads each sample's rows of one output; "
        "or use eval mode; or send batches of one sample.",
    )


def _joined(terms: list[Term], is_mean: bool) -> SampleLosses:
    values = torch.stack([term.value for term in terms])
    total = sum(term.weight for term in terms) or 1.0
    shares = values.new_tensor([term.weight / total if is_mean else 1.0 for term in terms])
    return SampleLosses(values, shares, apart=[term.value for term in terms])


def _weighs_nothing(is_mean: bool, step: Step) -> bool:
    return is_mean and step.batch.weight == 0


def _add_up(step: Step, values: Tensor, shares: Tensor, tolerance: Tolerance) -> bool:
    terms = (values.detach() * shares).where(shares != 0, 0).tolist()
    slack = max(tolerance.loss, 1e-9) * sum(map(abs, terms)) + 4 * tolerance.eps
    return bool(abs(sum(terms) - step.loss.item()) <= slack)


def _add_up_in_the_output(step: Step, values: Tensor, shares: Tensor, tolerance: Tolerance) -> bool:
    """Equal or tiny losses add up however they are weighed. Their gradients do not."""
    outputs = [part for _, part in leaves(step.output) if part.requires_grad]
    miss, size = _gap_in_gradient(step.loss, [(values * shares).sum()], outputs)
    return miss <= tolerance.derivative * size + 4 * tolerance.eps * float(shares.norm())


def _add_up_by_chance(of: DataLoss, step: Step, losses: SampleLosses, tolerance: Tolerance) -> bool:
    """Behind a head of zeros every sample has the same loss, even if they mix. Losses near 0 are mostly rounding."""
    sizes = losses.values.detach().abs()
    least, most = float(sizes.min()), float(sizes.max())
    if most - least > 10 * tolerance.loss * most or least < 100 * tolerance.eps:
        return False
    terms = [loss * share for loss, share in zip(losses.apart or (), losses.shares, strict=True)]
    miss, size = _gap_in_gradient(step.loss, terms, list(of.parameters.values()))
    return miss > tolerance.derivative * size


def _gap_in_gradient(loss: Tensor, terms: Sequence[Tensor], variables: Sequence[Tensor]) -> tuple[float, float]:
    """‖∇loss − Σ ∇term‖, and the sum of those gradients' norms. Zeros where they cannot be had."""
    if not variables or any(map(is_reentrant_checkpoint, custom_nodes(loss))):
        return 0.0, 0.0
    gap, size = WeightedSums(), 0.0
    for value, sign in [(loss, 1.0), *((term, -1.0) for term in terms)]:
        if value.requires_grad:
            gradients = differentiate([value], variables, retain_graph=True)
            gap.add(gradients, sign)
            size += _norm(gradients)
    return _norm(gap.divided_by(1.0, len(variables))), size


def _norm(parts: Sequence[Tensor | None]) -> float:
    return math.hypot(*(float(widened(part).norm()) for part in parts if part is not None))


def _tolerance(of: DataLoss, step: Step) -> Tolerance:
    return tolerance_of(of, narrowest_behind(step.loss))  # Hugging Face's losses cast the logits to float32


def _said(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}"
