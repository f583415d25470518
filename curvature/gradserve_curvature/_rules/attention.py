"""Attention as torch's plain kernel writes it, softmax(q·kᵀ·scale + mask)·v, but with the rule for softmax."""

import math

import torch
from torch import Tensor

from gradserve_curvature._rules.softmax import Softmax
from gradserve_curvature._torch_internals import masked_softmax


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if dropout_p or enable_gqa or min(query.dim(), key.dim(), value.dim()) < 2:
        return None
    if attn_mask is not None and (is_causal or attn_mask.dtype not in (torch.bool, query.dtype)):
        return None
    scores = (query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = scores.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -math.inf)
        if torch.broadcast_shapes(scores.shape, attn_mask.shape) != scores.shape:
            return None
        scores = scores + attn_mask
    rule = _MaskedSoftmax(-1)
    return rule.attach(rule.formula(scores.detach()), scores) @ value


class _MaskedSoftmax(Softmax):
    def formula(self, *inputs: Tensor) -> Tensor:
        weights: Tensor = masked_softmax(inputs[0], self.dim)  # zeros for a query that sees no key
        return weights
