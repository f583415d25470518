"""From M·v to (M + damping·I)·v, for the result of a pass over the data."""

from dataclasses import replace

import torch
from torch import Tensor

from gradserve_curvature._linear.product import Vectors
from gradserve_curvature._loss.data_loss import Derivative
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._tensors.sums import widened
from gradserve_curvature._tensors.trees import leaves, map_leaves


def plus_damping(product: Tensor, vector: Tensor, damping: float) -> Tensor:
    wide = widened(product)
    return torch.add(wide, vector.to(wide), alpha=damping)


def damped(result: Derivative, rule: Vectors, damping: float) -> Derivative:
    def damp(product: Tensor, vector: Tensor) -> Tensor:
        return plus_damping(product, vector, damping).to(product.dtype)

    if rule.vector is not None:
        pairs = zip(result.params.items(), rule.vector, strict=True)
        result = replace(result, params={name: damp(product, part) for (name, product), part in pairs})
    if rule.input_vector is not None:
        parts = rule.input_vector.parts
        result = replace(result, input=map_leaves(lambda path, product: damp(product, parts[path]), result.input))
    named = {**result.params, **dict(leaves(result.input, "input"))}
    check_finite("The damped product", named, list(named.values()))
    return result
