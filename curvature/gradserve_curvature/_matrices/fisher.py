"""The Fisher matrix, with labels drawn from the model or with the true ones (Martens, 2020; Kunstner et al., 2019)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradserve_curvature._data.sample_rows import by_sample, sample_count
from gradserve_curvature._errors import ModelError, UnsplittableError
from gradserve_curvature._linear.jacobian import Jacobian
from gradserve_curvature._linear.product import LinearMap
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.large_logits import are_large, expanded_ones
from gradserve_curvature._loss.likelihoods import DRAWS
from gradserve_curvature._loss.named import CriterionLoss
from gradserve_curvature._loss.own import LossFunction
from gradserve_curvature._matrices.base import Curvature
from gradserve_curvature._samples.losses import loss_by_sample, sample_losses
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.trees import Tree


class Fisher(Curvature):
    """A sum of one outer product for each sample, + damping·I.

    By default each sample's labels are drawn from the model's own prediction, by `seed`, and are the same in every
    product. The expectation over seeds is the GGN. The loss must be "cross_entropy", "causal_lm", "nll", "mse" or
    "bce_with_logits".

    Args:
        model: The model, or a ready `DataLoss` in place of `model`, `data` and `loss`.
        data: One batch, or an iterable of batches. A batch is a tensor, a mapping or `(input, target)`.
        loss: A name such as "cross_entropy", one of torch's losses, or your own `loss(output, target)`.
        empirical: Use the true labels, and any loss: Σ wᵢ·∇ℓᵢ·∇ℓᵢᵀ / Σ wᵢ for a mean, in which sample i has the weight
            wᵢ, and Σ ∇ℓᵢ·∇ℓᵢᵀ for a sum. This measures the gradients' spread, and is not an estimate of the GGN.
        **options: `damping`, `memory_budget` and `tuned` as for `Curvature`, and any of `DataLoss`.

    Examples:
        >>> model, batch = nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2))
        >>> (Fisher(model, batch, "mse", empirical=True) @ torch.ones(8)).shape
        torch.Size([8])
    """

    title = "The Fisher-vector product"

    def __init__(
        self,
        model: nn.Module | DataLoss,
        data: Tree = None,
        loss: str | LossFunction | None = None,
        *,
        empirical: bool = False,
        **options: Any,
    ) -> None:
        self.empirical = empirical
        super().__init__(model, data, loss, **options)

    def _adapted(self, of: DataLoss) -> DataLoss:
        if self.empirical:
            return loss_by_sample(of)
        loss, chosen = of.loss, of.batch_loss()
        if not isinstance(chosen, CriterionLoss) or chosen.criterion.function not in DRAWS:
            given = "an objective" if loss is None else f"the loss {getattr(loss, '__name__', loss)!r}"
            raise ModelError(
                f"The Fisher matrix draws labels from the loss's likelihood, but none is known for {given}.",
                "Name one of 'cross_entropy', 'causal_lm', 'nll', 'mse' and 'bce_with_logits'; or use the GGN, which "
                "is this matrix's expectation; or the empirical Fisher, which takes the true labels.",
            )
        if of.pieces.count > 1:
            raise UnsplittableError("the Fisher matrix draws its labels for a whole batch at a time")
        self._criterion = chosen.criterion
        return of

    def linearise(self, step: Step) -> LinearMap:
        return self._of_true_labels(step) if self.empirical else self._of_drawn_labels(step)

    def _of_true_labels(self, step: Step) -> LinearMap:
        """Jᵀ diag(shares) J, where row i of J is the gradient of sample i's loss."""
        values, shares = self._true_losses(step)
        if not values.requires_grad:
            return lambda vector: [None] * len(vector)
        jacobian = Jacobian([values], replace(step, loss=values.sum()), self.audit)
        return jacobian.around(lambda parts: [None if part is None else shares * part for part in parts])

    def _true_losses(self, step: Step) -> tuple[Tensor, Tensor]:
        losses = sample_losses(self.of, step)
        if not losses.adds_up:
            raise ModelError(
                "The empirical Fisher needs each sample's weight in the loss, but a batch's loss is not the plain mean "
                "(or, with reduction='sum', the sum) of its samples' own: it weighs them unequally, or mixes them.",
                "Name the loss, with ignore_index or weight in loss_args; or set reduction to what the loss does; "
                "or send batches of one sample, each with its batch_weight.",
            )
        return losses.values, losses.shares

    def _of_drawn_labels(self, step: Step) -> LinearMap:
        """Jᵀ M J in the output, where M has a block sᵢ·sᵢᵀ for each sample. The draws continue the batch's stream."""
        output, count = step.output, max(1, sample_count(step.batch))
        with torch.no_grad():
            s = DRAWS[self._criterion.function](self._criterion, output.detach(), step.batch.target)
        s = s.reshape(1, -1) if count == 1 else by_sample(s, count, "output").reshape(count, -1)
        if not output.requires_grad:
            return lambda vector: [None] * len(vector)
        shape, scale = output.shape, step.scale

        def times(tangent: Tensor) -> Tensor:
            return (s * ((s * tangent.reshape_as(s)).sum(1, keepdim=True) / scale)).reshape(shape)

        jacobian = Jacobian([output], step, self.audit, [expanded_ones(output)] if are_large(output) else ())
        return jacobian.around(lambda parts: [None if part is None else times(part) for part in parts])
