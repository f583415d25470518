"""The Jacobian J of any tensors of a graph, and the matrices Jᵀ M J.

Jv comes from reverse mode twice: Jᵀu is linear in u, and the gradient of ⟨Jᵀu, v⟩ by u is Jv. Forward mode through
`torch.func` is wrong for some normalisations, and would run the model again for every vector.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradserve_curvature._autograd.graphs import pull_back
from gradserve_curvature._linear.product import LinearMap, Parts, zeros_if_reached
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.step import Step


class Jacobian:
    """Of `outputs`, which `step.loss` was computed from, by `step.variables`. None stands for zeros throughout.

    `pulled` is Jᵀu, for a `u` that is all ones unless it is given.
    """

    def __init__(self, outputs: Sequence[Tensor], step: Step, audit: FunctionAudit, u: Sequence[Tensor] = ()) -> None:
        self._outputs, self._variables, self._retain_graph = list(outputs), step.variables, step.retain_graph
        self._u = [cotangent.detach().requires_grad_() for cotangent in u or map(torch.ones_like, outputs)]
        with audit.watching(step, only_linear=True):
            self.pulled = pull_back(outputs, step.variables, self._u, create_graph=True)
        self._reached = [gradient is not None for gradient in self.pulled]

    def jvp(self, vector: Parts) -> list[Tensor | None]:
        """Jv: from a tensor for each variable to one for each output."""
        return pull_back(self.pulled, self._u, vector, retain_graph=True)

    def vjp(self, cotangents: Parts, *, retain_graph: bool = True) -> list[Tensor | None]:
        """Jᵀu: from a tensor for each output to one for each variable."""
        products = pull_back(self._outputs, self._variables, cotangents, retain_graph=retain_graph)
        return zeros_if_reached(products, self._reached, self._variables)

    def around(self, middle: LinearMap) -> LinearMap:
        """Jᵀ M J, where `middle` multiplies by M."""
        return lambda vector: self.vjp(middle(self.jvp(vector)), retain_graph=self._retain_graph)


def noise_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Normal numbers, the same every time, which leave the global generators alone."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(y.shape, generator=generator, device="cpu").to(y.device, y.dtype) for y in tensors]
