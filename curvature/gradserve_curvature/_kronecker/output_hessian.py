"""Each sample's H, the Hessian of the summed loss in the model's output."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._data.sample_rows import rows_of_samples, sample_count
from gradserve_curvature._errors import ModelError
from gradserve_curvature._loss.criteria import Criterion
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.named import CriterionLoss
from gradserve_curvature._matrices.ggn import hessian_in_output
from gradserve_curvature._samples.gradients import Seed
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.sums import widened

_LEAST_FLOAT16 = 2.0**-24


def softmax_criterion(of: DataLoss) -> Criterion | None:
    """The loss, if it is a cross-entropy. Its H has a formula."""
    loss = of.batch_loss()
    return loss.criterion if isinstance(loss, CriterionLoss) and loss.criterion.function is F.cross_entropy else None


class OutputHessian:
    """By autograd. It acts on rows, each of which holds all of one sample's outputs."""

    def __init__(self, of: DataLoss, step: Step, audit: FunctionAudit) -> None:
        self._count, self._scale = sample_count(step.batch), step.scale
        self.outputs, self._hessian = hessian_in_output(step, of.parameters, audit)

    def __call__(self, rows: Tensor) -> Tensor:
        return self._scale * self._joined(self._hessian(self._split(rows)))

    def zeros(self) -> Tensor:
        return self._joined([None] * len(self.outputs))

    def seed(self, rows: Tensor) -> Seed:
        return Seed(self.outputs, self._split(rows), self._count)

    def refuse_mixing(self, noise: Tensor) -> None:
        """Scaling a sample's row must scale only its own. A power of two rounds nothing, so even the faint coupling
        of a root of the mean shows.

        Two samples with the same factor could be coupled unseen. Any two differ in a digit of their numbers in base 4.
        """
        numbers, unscaled = torch.arange(len(noise), device=noise.device), self(noise)
        for shift in range(0, max(0, len(noise) - 1).bit_length(), 2):
            c = noise.new_tensor([1, -1, 2, -2])[numbers // 2**shift % 4, None]
            if self._differ(self(c * noise), c * unscaled):
                raise ModelError(
                    "The loss compares the samples of a batch with each other, so none has a curvature of its own.",
                    "Give a loss that is a sum or a mean over the samples, or use method='dot'.",
                )

    def _differ(self, found: Tensor, expected: Tensor) -> bool:
        if all(y.dtype is not torch.float16 for y in self.outputs):
            return bool((found - expected).norm() > 1e-5 * expected.norm())
        # Float16 underflows, so its tolerance is wide. Each output has its own, or a large one would hide the others.
        underflow = 4 * _LEAST_FLOAT16 * self._scale * len(found) ** 0.5
        return bool(((found - expected).norm(dim=0) > 0.05 * expected.norm(dim=0) + underflow).any())

    def _joined(self, parts: Sequence[Tensor | None]) -> Tensor:
        dense = [torch.zeros_like(y) if part is None else part for y, part in zip(self.outputs, parts, strict=True)]
        return torch.cat([rows_of_samples(widened(part.detach()), self._count) for part in dense], 1)

    def _split(self, rows: Tensor) -> list[Tensor]:
        parts = rows.split([y.numel() // self._count for y in self.outputs], 1)
        return [part.reshape(y.shape).to(y.dtype) for y, part in zip(self.outputs, parts, strict=True)]
