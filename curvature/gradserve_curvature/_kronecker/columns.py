"""Cotangents s₁, s₂, … for a model's output, with Σ ±s·sᵀ exactly each sample's H. Each costs a backward pass."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradserve_curvature._data.sample_rows import rows_of_samples, sample_count
from gradserve_curvature._kronecker.output_hessian import OutputHessian, softmax_criterion
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.likelihoods import root_of_class_weights
from gradserve_curvature._samples.gradients import Seed
from gradserve_curvature._samples.unit_seeds import fixed_noise
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.trees import leaves


def column_count(step: Step) -> int:
    """The entries of one sample's output."""
    return sum(y.numel() for _, y in leaves(step.output) if y.requires_grad) // sample_count(step.batch)


class Columns:
    def __init__(self, of: DataLoss) -> None:
        self._of, self._softmax, self._audit = of, softmax_criterion(of), FunctionAudit()

    def __call__(self, step: Step) -> Iterator[tuple[Seed, float]]:
        """Each with its sign, which is −1 only where the loss is not convex."""
        if self._softmax is not None:
            roots = root_of_class_weights(self._softmax, step.output.detach(), step.batch.target)
            yield from ((seed, 1.0) for seed in _of_softmax(step.output, roots, sample_count(step.batch)))
            return
        hessian = OutputHessian(self._of, step, self._audit)
        if not hessian.outputs:
            return
        values, vectors = _eigenpairs(hessian)
        rounding = values.shape[1] * torch.finfo(values.dtype).eps * values.abs().amax(1)
        for column, value in enumerate(values.unbind(1)):
            vector = _unit_rows(values, column) if vectors is None else vectors[..., column]
            for sign, part in ((1.0, value.clamp(min=0)), (-1.0, (-value).where(value < -rounding, 0))):
                if part.any():
                    yield hessian.seed(part.sqrt()[:, None] * vector), sign


def _of_softmax(logits: Tensor, roots: Tensor, count: int) -> Iterator[Seed]:
    """diag(p) − p·pᵀ = Σₖ pₖ·(eₖ − p)·(eₖ − p)ᵀ, at each position of a sample."""
    axis = min(1, logits.ndim - 1)
    classes_last = logits.detach().softmax(axis).movedim(axis, -1)
    p = rows_of_samples(classes_last, count).unflatten(1, (-1, logits.shape[axis]))
    roots = roots.reshape(count, -1)
    for position in roots.any(0).nonzero().flatten().tolist():
        for label in range(p.shape[2]):
            column = torch.zeros_like(p)
            column[:, position] = -p[:, position]
            column[:, position, label] += 1
            column[:, position] *= (roots[:, position] * p[:, position, label].sqrt())[:, None]
            yield Seed([logits], [column.reshape(classes_last.shape).movedim(-1, axis).contiguous()], count)


def _eigenpairs(hessian: OutputHessian) -> tuple[Tensor, Tensor | None]:
    """Of each sample's H. If they are all diagonal, as for a loss of each entry, there are no vectors."""
    zeros = hessian.zeros()
    noise, sums = fixed_noise(zeros), hessian(zeros + 1)
    hessian.refuse_mixing(noise)
    if torch.allclose(hessian(noise), sums * noise, rtol=100 * torch.finfo(zeros.dtype).eps, atol=0):
        return sums, None
    dense = torch.stack([hessian(_unit_rows(zeros, column)) for column in range(zeros.shape[1])], 2)
    values, vectors = torch.linalg.eigh(dense.double().cpu())
    return values.to(zeros), vectors.to(zeros)


def _unit_rows(like: Tensor, column: int) -> Tensor:
    rows = torch.zeros_like(like)
    rows[:, column] = 1
    return rows
