"""Each sample's gradient along one direction, whichever inverse gave that."""

from dataclasses import replace

import torch
from torch import Tensor

from gradserve_curvature._data.batches import in_data_set_order
from gradserve_curvature._errors import NonFiniteError
from gradserve_curvature._linear.jacobian import Jacobian
from gradserve_curvature._loss.data_loss import DataLoss, Progress
from gradserve_curvature._samples.losses import loss_by_sample, sample_losses, warn_unless_added_up
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.pieces import sweep
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.sums import widened


def sample_scores(of: DataLoss, u: dict[str, Tensor], audit: FunctionAudit, progress: Progress | None) -> Tensor:
    """∇ℓᵢ·u for each sample i, in the data set's order, from one pass over the data."""
    of = loss_by_sample(of).variant(batches=in_data_set_order(of.batches))
    rule = _Scores(of, u, audit)
    sweep(of, rule).run(progress)
    return torch.cat(rule.scores)


class _Scores:
    """J·u, where row i of J is ∇ℓᵢ: all of a batch's scores for the price of one product."""

    title, order, stack, reads_output = "The influence", 2, None, True

    def __init__(self, of: DataLoss, u: dict[str, Tensor], audit: FunctionAudit) -> None:
        self._of, self._audit = of, audit
        self._u = [u[name].to(parameter) for name, parameter in of.parameters.items()]
        self.scores: list[Tensor] = []

    def __call__(self, step: Step) -> list[Tensor | None]:
        losses = sample_losses(self._of, step)
        warn_unless_added_up(losses)
        values = losses.values
        jacobian = Jacobian([values], replace(step, loss=values.sum()), self._audit)
        (scores,) = jacobian.jvp(self._u)
        scores = widened(torch.zeros_like(values) if scores is None else scores).cpu()
        if faulty := (~scores.isfinite()).nonzero().flatten().tolist():
            sample = sum(map(len, self.scores)) + faulty[0]
            raise NonFiniteError(
                f"The influence of sample {sample} is {scores[faulty[0]].item()}.",
                "Look at that sample's gradient, and raise the damping.",
                sample=sample,
            )
        if step.is_trial:  # a piece must give its samples the scores that they have in the whole batch
            return jacobian.vjp([losses.shares * scores.to(values)])
        self.scores.append(scores)
        return [variable.new_zeros(()).expand_as(variable) for variable in step.variables]
