"""Cross-entropy over logits as large as a language model's, a few rows at a time.

Torch keeps several tensors like the logits for each order of derivative. Here only the logits are kept, and a
derivative allocates only its result.

A row's loss is −⟨q, log p⟩, where p is the softmax of its logits and q holds the label's weight, less what smoothing
spreads over all classes. With a = Σq, its gradient is a·p − q, and its Hessian is a·(diag p − p·pᵀ).
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gradserve_curvature._data.labels import IGNORED_LABEL
from gradserve_curvature._rules.rule import Rule, Tensors, Wanted

LARGE = 2**22  # entries. Below that torch's own kernels are quicker, and their copies do not matter.
CHUNK_ENTRIES = {"cpu": 2**19}  # to stay in the cache
CHUNK_ENTRIES_ELSEWHERE = 2**24  # so that the kernels are few


def are_large(logits: Tensor) -> bool:
    """Whether they are (rows, classes), and worth taking in chunks."""
    return logits.ndim == 2 and logits.numel() > LARGE


def chunks_of(logits: Tensor) -> list[slice]:
    size = max(1, CHUNK_ENTRIES.get(logits.device.type, CHUNK_ENTRIES_ELSEWHERE) // logits.shape[1])
    return [slice(first, first + size) for first in range(0, len(logits), size)]


def expanded_ones(like: Tensor) -> Tensor:
    """Ones that take no memory."""
    return like.new_ones(()).expand_as(like)


@dataclass
class RowLosses(Rule):
    """Torch's `cross_entropy` with reduction="none". Its fields are that function's arguments."""

    labels: Tensor
    weight: Tensor | None = None
    ignore_index: int = IGNORED_LABEL
    label_smoothing: float = 0.0

    def of(self, logits: Tensor) -> Tensor:
        plain = logits.detach()
        losses = plain.new_empty(len(plain))
        for rows in chunks_of(plain):
            losses[rows] = self._by_torch(plain[rows], self.labels[rows])
        return self.attach(losses, logits)

    def hessian_times(self, logits: Tensor, shares: Tensor, tangent: Tensor) -> Tensor:
        """For the loss Σ shareᵢ·lossᵢ."""
        product: Tensor = self.product([tangent], shares, [logits.detach()], (), [False, True])[1]
        return product

    def formula(self, *inputs: Tensor) -> Tensor:
        return self._by_torch(inputs[0], self.labels)

    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        (logits,) = inputs
        labels, on_label, spread, a = self._q(logits)
        gradient, by_p = logits.new_empty(logits.shape), (g * a)[:, None]
        for rows in chunks_of(logits):
            torch.mul(logits[rows].softmax(1), by_p[rows], out=gradient[rows])
        if self.label_smoothing:
            gradient.addr_(g * spread, self._class_weights(logits), alpha=-1)
        return (gradient.scatter_add_(1, labels, -(g * on_label)[:, None]),)

    def product(self, tangents: Tensors, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        (dx,), (logits,) = tangents, inputs
        labels, on_label, spread, a = self._q(logits)
        means, by_p = logits.new_empty(len(logits)), (g * a)[:, None]  # each row's ⟨p, ẋ⟩
        product = logits.new_empty(logits.shape) if wanted[1] else None
        for rows in chunks_of(logits):
            p = logits[rows].softmax(1)
            means[rows] = (p * dx[rows]).sum(1)
            if product is not None:
                torch.sub(dx[rows], means[rows, None], out=product[rows]).mul_(p).mul_(by_p[rows])
        dy = a * means - on_label * dx.gather(1, labels).squeeze(1)
        if self.label_smoothing:
            dy -= spread * (dx @ self._class_weights(logits))
        return dy, product

    def _q(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The labels as a column; q as on_label·[class = label] + spread·(the class's weight); and a."""
        is_scored, weights = self.labels != self.ignore_index, self._class_weights(logits)
        labels, scored = self.labels * is_scored, is_scored.to(logits.dtype)
        on_label = (1 - self.label_smoothing) * weights[labels] * scored
        spread = self.label_smoothing / len(weights) * scored
        return labels[:, None], on_label, spread, on_label + spread * weights.sum()

    def _class_weights(self, logits: Tensor) -> Tensor:
        return logits.new_ones(logits.shape[1]) if self.weight is None else self.weight

    def _by_torch(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(
            logits,
            labels,
            self.weight,
            ignore_index=self.ignore_index,
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
