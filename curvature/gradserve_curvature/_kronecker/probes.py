"""Random cotangents s for a model's output, with E[s·sᵀ] the Hessian of the summed loss in that output.

Each sample's gradient of ⟨s, output⟩ then has that sample's share of the GGN as its second moment. Unlike a drawn
label, random signs see the curvature of a sample that the model is sure of.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gradserve_curvature._data.sample_rows import rows_of_samples, sample_count
from gradserve_curvature._kronecker.output_hessian import OutputHessian, softmax_criterion
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._loss.likelihoods import root_of_class_weights
from gradserve_curvature._samples.gradients import Seed
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.step import Step

_LANCZOS_STEPS = 16


class Probes:
    """For one pass. A sample's signs depend on neither the device nor how its batch is cut into pieces."""

    def __init__(self, of: DataLoss, number: int) -> None:
        self._of, self._audit = of, FunctionAudit()
        self._number, self._batch = number, -1
        self._softmax = softmax_criterion(of)

    def __call__(self, step: Step) -> Seed:
        count = sample_count(step.batch)
        if step.index != self._batch:
            self._batch, self._bits = (
                step.index,
                np.random.PCG64([self._of.seed, self._number, self._of.first_batch + step.index]),
            )
        if self._softmax is not None:
            roots = root_of_class_weights(self._softmax, step.output.detach(), step.batch.target)
            return Seed([step.output], [self._of_softmax(step.output.detach(), roots, count)], count)
        hessian = OutputHessian(self._of, step, self._audit)
        if not hessian.outputs:
            return Seed([], [], count)
        signs = self._signs(hessian.zeros())
        hessian.refuse_mixing(signs)
        return hessian.seed(_root_times(hessian, signs))

    def _of_softmax(self, logits: Tensor, roots: Tensor, count: int) -> Tensor:
        """With u = √p ⊙ signs, u − p·Σu has the covariance diag(p) − p·pᵀ."""
        axis = min(1, logits.ndim - 1)
        probe = logits.softmax(axis).contiguous()
        samples = max(1, count * 2**22 // probe.numel())  # so that only one tensor is as large as the logits
        size = len(probe) if count == 1 else len(probe) // count * samples
        for p in probe.split(size):
            u = p.sqrt()
            u.mul_(self._signs(rows_of_samples(u, max(1, count * len(p) // len(probe)))).view_as(u))
            torch.addcmul(u, p, u.sum(axis, keepdim=True), value=-1, out=p)
        return probe.mul_(roots.unsqueeze(axis))

    def _signs(self, like: Tensor) -> Tensor:
        count, length = like.shape
        words = self._bits.random_raw((count, math.ceil(length / 64)))
        bits = np.unpackbits(words.view(np.uint8), axis=1, count=length).view(np.int8)
        return torch.from_numpy(1 - 2 * bits).to(like.device).to(like.dtype)


def _root_times(multiply: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """√H times each row, by Lanczos on all the samples at once. Negative curvature counts as none."""
    length = start.shape[1]
    steps, noise = min(length, _LANCZOS_STEPS), 100 * torch.finfo(start.dtype).eps
    vectors, small = [start / math.sqrt(length)], start.new_zeros(len(start), steps, steps)
    for step in range(steps):
        image = multiply(vectors[step])
        size = image.norm(dim=1)
        small[:, step, step] = (image * vectors[step]).sum(1)
        for vector in reversed(vectors):
            image -= (image * vector).sum(1, keepdim=True) * vector
        rest = image.norm(dim=1)
        goes_on = rest > noise * size
        if step + 1 == steps or not goes_on.any():
            break
        small[:, step + 1, step] = rest * goes_on
        vectors.append(image * (1 / rest).where(goes_on, 0)[:, None])
    values, rotation = torch.linalg.eigh(small.double().cpu())
    weights = (rotation * values.clamp(min=0).sqrt()[:, None] * rotation[:, :1]).sum(2).to(start)
    return math.sqrt(length) * sum((weights[:, at, None] * vector for at, vector in enumerate(vectors)), 0 * start)
