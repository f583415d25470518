"""Implicit differentiation, to any order.

If z = f(z, θ), a cotangent g of z gives θ the gradient (∂f/∂θ)ᵀu, where u = g + Jᵀu and J = ∂f/∂z.
That u is a fixed point too, of a map that depends on g, z and θ, so the same rule differentiates it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradserve_layers._deq.graph import Gradients, Graph, fresh_input
from gradserve_layers._deq.layout import Layout
from gradserve_layers._errors import InputError
from gradserve_layers._rehearsal import rehearsal


@dataclass(frozen=True)
class System:
    """The map f, recorded at its fixed point. The graph's inputs are the parts of z, and then θ."""

    graph: Graph
    layout: Layout
    solve: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]  # u, from the product with Jᵀ and from g
    complete: bool = True

    @property
    def z(self) -> slice:
        return slice(len(self.layout.shapes))

    @property
    def theta(self) -> slice:
        return slice(len(self.layout.shapes), None)

    def transposed(self, u: Tensor) -> Tensor:
        """Jᵀu, in the layout's form."""
        return self.layout.join(self.graph.vjp(self.layout.split(u), self.z))

    def require_complete(self) -> None:
        if not self.complete:
            raise InputError(
                "The DEQ has no second derivative here: its cell hands a tensor that is neither one of its "
                "parameters nor part of `x` straight to a custom autograd.Function or to TorchScript.",
                "Make that tensor a part of `x`, or pass `tensor.view_as(tensor)` in its place.",
            )


def fixed_point(
    system: System, z: Sequence[Tensor], theta: Sequence[Tensor], outputs: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """The solution `z`, as a differentiable function of `theta`.

    Give the recorded `outputs` if they lead back to θ. A first derivative then leaves (∂f/∂θ)ᵀu to the caller's own
    backward pass, which computes only what was asked for, and frees the recording when it should.
    """
    attached: tuple[Tensor, ...] = _FixedPoint.apply(system, z, len(theta), *theta, *outputs)  # type: ignore[no-untyped-call]
    return attached


class _FixedPoint(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, system: System, z: Sequence[Tensor], count: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        solution = tuple(part.detach() for part in z)
        ctx.system, ctx.counts = system, (count, len(inputs) - count)
        ctx.save_for_backward(*solution, *inputs[:count])
        ctx.set_materialize_grads(False)
        return solution

    @staticmethod
    def backward(ctx: Any, *g: Tensor | None) -> tuple[Tensor | None, ...]:
        system: System = ctx.system
        by_theta: Gradients
        by_outputs: Gradients
        by_theta, by_outputs = ([None] * count for count in ctx.counts)
        if any(part is not None for part in g):
            arguments = ctx.saved_tensors
            u: Sequence[Tensor] = _adjoint(system, g)
            if torch.is_grad_enabled():
                system.require_complete()
                u = _differentiable_adjoint(system, arguments, g, u)
            if by_outputs and not torch.is_grad_enabled():
                by_outputs = u
            else:
                by_theta = system.graph.vjp_at(arguments, u, system.theta)
        return None, None, None, *by_theta, *by_outputs


@torch.no_grad()
@rehearsal()
def _adjoint(system: System, g: Gradients) -> list[Tensor]:
    return system.layout.split(system.solve(system.transposed, system.layout.join(g)))


@rehearsal()
def _differentiable_adjoint(
    system: System, arguments: Sequence[Tensor], g: Gradients, u: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Records h(u) = g + Jᵀu, whose θ is g together with the `arguments` of f."""
    cotangents = [torch.zeros_like(like) if part is None else part for part, like in zip(g, u, strict=True)]
    u_in, g_in = [fresh_input(part) for part in u], [fresh_input(part) for part in cotangents]
    products = system.graph.vjp(u_in, system.z, create_graph=True)
    h = [part if product is None else part + product for part, product in zip(g_in, products, strict=True)]
    graph = Graph.of(h, [*map(get_gradient_edge, [*u_in, *g_in]), *system.graph.inputs])
    return fixed_point(replace(system, graph=graph), u, [*cotangents, *arguments])
