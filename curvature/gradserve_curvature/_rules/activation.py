"""Smooth activations, element by element. Torch works out f′ and f″ again in every product; here they are kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradserve_curvature._exact import unwatched_grad
from gradserve_curvature._rules.rule import Rule, Tensors, Wanted


def activation(function: Callable[..., Tensor], /, input: Tensor, **options: Any) -> Tensor | None:
    if options.get("inplace") or "out" in options:
        return None
    rule = _Elementwise(lambda x: function(x, **options))
    return rule.attach(rule.formula(input.detach()), input)


def activation_by_output(function: Callable[..., Tensor], /, input: Tensor) -> Tensor | None:
    """Torch keeps only the output of these, so a model is free to overwrite the input."""
    rule = _Elementwise(function)
    return rule.attach(rule.formula(input.detach()), input.clone())


@dataclass
class _Elementwise(Rule):
    function: Callable[[Tensor], Tensor]

    def formula(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    def constants(self, y: Tensor, inputs: Tensors) -> Tensors:
        with torch.enable_grad():
            x = inputs[0].detach().requires_grad_()
            return unwatched_grad([self.function(x)], [x], [torch.ones_like(x)])

    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        (slope,) = constants
        return (slope * g,)

    def product_constants(self, g: Tensor, inputs: Tensors, constants: Tensors) -> Tensors:
        with torch.enable_grad():
            x = inputs[0].detach().requires_grad_()
            slope = unwatched_grad([self.function(x)], [x], [torch.ones_like(x)], create_graph=True)
            return unwatched_grad(slope, [x], [g.detach()])

    def product(self, tangents: Tensors, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        (dx,), (slope, g_bend) = tangents, constants  # f′ and g·f″
        return slope * dx if wanted[0] else None, g_bend * dx if wanted[1] else None
