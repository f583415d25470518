"""A recorded computation, as a function of other tensors that have the same values as its inputs.

The cell is recorded before the differentiable fixed point exists, yet second derivatives need the cell's
derivative as a function of that fixed point. The values agree, so the one recording serves for every order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from gradserve_layers._rehearsal import real_pass
from gradserve_layers._torch_internals import node_class_of

Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class Graph:
    """It holds edges and no tensors, so that a backward pass frees its memory. A constant output is None."""

    outputs: Sequence[GradientEdge | None]
    inputs: Sequence[GradientEdge]

    @classmethod
    def of(cls, outputs: Gradients, inputs: Sequence[GradientEdge]) -> "Graph":
        return cls([get_gradient_edge(y) if y is not None and y.requires_grad else None for y in outputs], inputs)

    @real_pass()
    def vjp(self, cotangents: Gradients, by: slice, *, create_graph: bool = False) -> Gradients:
        """The derivative of Σ cotangent · output by `inputs[by]`."""
        pairs = [(y, v) for y, v in zip(self.outputs, cotangents, strict=True) if y is not None and v is not None]
        if not pairs or not self.inputs[by]:
            return [None] * len(self.inputs[by])
        outputs, vectors = zip(*pairs, strict=True)
        return torch.autograd.grad(
            outputs, self.inputs[by], vectors, retain_graph=True, create_graph=create_graph, allow_unused=True
        )

    def vjp_at(self, arguments: Sequence[Tensor], cotangents: Gradients, by: slice) -> Gradients:
        """The same, and differentiable in the cotangents and in `arguments`, which stand for the inputs."""
        if not torch.is_grad_enabled():
            return self.vjp(cotangents, by)
        vectors = [None if v is None else fresh_input(v) for v in cotangents]
        results = self.vjp(vectors, by, create_graph=True)
        graph = Graph.of(results, [*self.inputs, *(get_gradient_edge(v) for v in vectors if v is not None)])
        given = [v for v in cotangents if v is not None]
        attached: Gradients = _Substitution.apply(graph, results, *arguments, *given)  # type: ignore[no-untyped-call]
        return attached


class _Substitution(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, graph: Graph, values: Gradients, *arguments: Tensor) -> tuple[Tensor | None, ...]:
        ctx.graph = graph
        ctx.save_for_backward(*arguments)
        ctx.set_materialize_grads(False)
        return tuple(None if value is None else value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.graph.vjp_at(ctx.saved_tensors, cotangents, slice(None))


def fresh_input(value: Tensor) -> Tensor:
    """`value`, as the start of a new graph. Unlike a leaf, it collects no `.grad`."""
    with torch.enable_grad():
        anchor = value.new_empty(0).requires_grad_()
        start: Tensor = _Start.apply(anchor, value.detach())  # type: ignore[no-untyped-call]
    return start


def is_fresh_input(node: Node) -> bool:
    return isinstance(node, node_class_of(_Start))


class _Start(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, value: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[None, None]:
        return None, None
