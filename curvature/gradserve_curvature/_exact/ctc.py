"""Torch's gradient of the CTC loss is too large by exp(log_probs), which only a log_softmax before it cancels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_REARRANGEMENTS = ("Transpose", "Permute", "Clone", "ToCopy", "Unsqueeze")


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    result0: Tensor,
    blank: int = 0,
    zero_infinity: bool = False,
) -> Tensor:
    frames, labels = (torch.as_tensor(lengths) for lengths in (input_lengths, target_lengths))
    loss = F.ctc_loss(log_probs, targets, frames, labels, blank, "none", zero_infinity)
    is_read = torch.arange(len(log_probs), device=log_probs.device)[:, None] < frames.to(log_probs.device)
    excess = log_probs.where((is_read & result0.isfinite())[..., None], 0).exp().sum((0, 2))
    return loss - (excess - excess.detach())


def lacks_log_softmax(log_probs: Tensor, node: Any = None) -> bool:
    source = node and node.next_functions[0][0]
    while source is not None and source.name().startswith(_REARRANGEMENTS):
        source = source.next_functions[0][0]
    if source is None or source.name() != "LogSoftmaxBackward0":
        return True
    return bool(log_probs[:1].logsumexp(-1).abs().gt(0.05).any())  # it was along another axis
