"""The hook that gives the gradient of an operator's formula in place of its node's own."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradserve_curvature._exact.engine import unwatched_grad
from gradserve_curvature._exact.fault import Formula
from gradserve_curvature._exact.reductions import shortest_length
from gradserve_curvature._torch_internals import running_node

Gradients = tuple[Tensor | None, ...]


class Mend:
    def __init__(self, formula: Formula, arguments: dict[str, Any]) -> None:
        self._formula, self._arguments = formula, arguments

    def __call__(self, found: Gradients, given: Gradients) -> Gradients | None:
        create_graph, (g, *by_other_results) = torch.is_grad_enabled(), given
        if g is None or not self._formula.is_due() or any(gradient is not None for gradient in by_other_results):
            return None
        names = self._formula.varied[: len(found)]
        wanted = {name: gradient for name, gradient in zip(names, found, strict=True) if gradient is not None}
        if not wanted or not g.numel() or any(gradient.layout is not torch.strided for gradient in wanted.values()):
            return None
        with torch.enable_grad():
            variables = {name: self._variable(name, like) for name, like in wanted.items()}
            y = self._formula({**self._arguments, **variables, "output_shape": g.shape})[0]
            g = _at_zero_lengths(g, y) if self._formula.is_length else g
            gradients = unwatched_grad(
                [y], list(variables.values()), [g.to(y.dtype)], create_graph=create_graph, materialize_grads=True
            )
        by_name = dict(zip(variables, gradients, strict=True))
        return tuple(by_name.get(name) for name in names)

    def _variable(self, name: str, like: Tensor) -> Tensor:
        """An alias makes the derivative a partial one. A node keeps no argument that no gradient depends on."""
        value: Tensor | None = self._arguments.get(name)
        if value is None:
            return torch.zeros(like.shape, dtype=like.dtype, device=like.device, requires_grad=True)
        return value.view_as(value) if value.requires_grad else value.detach().requires_grad_()


def _at_zero_lengths(g: Tensor, lengths: Tensor) -> Tensor:
    """The gradient by x of φ(d), with d = |x|, is x·φ′(d) / d. If φ is smooth in d², that tends to x·φ″(0)."""
    is_zero = lengths.detach() < 2 * shortest_length(lengths.dtype)
    if not is_zero.any():
        return g
    edge: Any = GradientEdge(running_node(), 0)
    bend = (
        unwatched_grad([(g * is_zero).sum()], [edge], create_graph=True, allow_unused=True)[0]
        if g.requires_grad
        else None
    )
    return torch.where(is_zero, 0 if bend is None else bend * lengths, g)
