"""Every sample's gradient for one batch, held as what one backward pass leaves at each layer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from gradserve_curvature._autograd.graphs import differentiate, through_grad_fields
from gradserve_curvature._exact import unwatched_grad
from gradserve_curvature._samples.terms import Dense, Term, of_transpose
from gradserve_curvature._samples.uses import Graph, Place, Use
from gradserve_curvature._tensors.flat import flat_dtype
from gradserve_curvature._tensors.sums import with_memory

# Of the samples that are worked on together: the entries of their gradients, and of a convolution's patches. On a CPU
# the patches should stay in the cache.
_MOST_ENTRIES = 2**24
_MOST_PATCH_ENTRIES = {"cpu": 2**20}


class Layout(Enum):
    """How the samples share a layer's rows."""

    BY_SAMPLE = "each sample's rows together"
    BY_POSITION = "each position's rows together, as inside attention and RNNs"

    def rows(self, tensor: Tensor, count: int) -> Tensor:
        """From (rows, …) to (samples, rows of each, …)."""
        if self is Layout.BY_SAMPLE:
            return torch.unflatten(tensor, 0, (count, -1))
        return torch.unflatten(tensor, 0, (-1, count)).transpose(0, 1)


@dataclass(frozen=True)
class Seed:
    """Sample n's gradient is that of its rows of Σ ⟨output, cotangent⟩."""

    outputs: Sequence[Tensor]
    cotangents: Sequence[Tensor]
    count: int

    @classmethod
    def of_losses(cls, losses: Tensor) -> "Seed":
        return cls([losses], [torch.ones_like(losses)], losses.numel())

    def scaled(self, factors: Tensor) -> "Seed":
        """One for each sample."""
        scaled = [(part.reshape(self.count, -1) * factors.to(part)[:, None]).view_as(part) for part in self.cotangents]
        return Seed(self.outputs, scaled, self.count)

    def pull_back(
        self, uses: Sequence[Use], leaves: Sequence[Tensor], whole_model: nn.Module | None
    ) -> dict[Any, Tensor]:
        """δ by node, and the gradient by leaf. Autograd skips what only other leaves need, as weights' gradients.

        With `whole_model` it runs `backward` instead, for custom nodes that write that model's `.grad` themselves.
        """
        nodes = list(dict.fromkeys(use.site.node for use in uses))
        if whole_model is None:
            wanted: list[Any] = [*(GradientEdge(node, 0) for node in nodes), *leaves]
            found = differentiate(self.outputs, wanted, self.cotangents, retain_graph=True) if wanted else []
        else:
            found = self._by_backward(nodes, leaves, whole_model)
        return {key: value for key, value in zip([*nodes, *leaves], found, strict=True) if value is not None}

    def _by_backward(self, nodes: Sequence[Any], leaves: Sequence[Tensor], model: nn.Module) -> list[Tensor | None]:
        total = torch.stack([(y * u).sum() for y, u in zip(self.outputs, self.cotangents, strict=True)]).sum()
        arrived: dict[Any, Sequence[Tensor | None]] = {}
        with ExitStack() as hooks:
            for node in nodes:
                hooks.enter_context(node.register_prehook(partial(arrived.__setitem__, node)))
            of_leaves = through_grad_fields(total, leaves, model.parameters(), retain_graph=True)
        return [*(arrived[node][0] if node in arrived else None for node in nodes), *of_leaves]


@dataclass(frozen=True)
class SampleGradients:
    count: int
    graph: Graph
    uses: Mapping[Tensor, Sequence[Use]]  # by parameter
    layouts: Mapping[Place, Layout]
    deltas: Mapping[Any, Tensor]  # by node

    def live_uses(self, parameter: Tensor) -> list[Use]:
        return [use for use in self.uses[parameter] if use.site.node in self.deltas]

    def chunks(self, parameter: Tensor, among: range | None = None, *, as_patches: bool = False) -> Iterator[slice]:
        """The samples, or those `among` them, as many at a time as suit this parameter."""
        size = _MOST_ENTRIES // max(1, parameter.numel())
        for use in self.uses[parameter]:
            is_kernel = use.site.node.name() == "ConvolutionBackward0" and use.site.position == 1
            if is_kernel and (as_patches or use.site.saved("transposed")):
                patches = use.site.output_shape[2:].numel() * use.site.shape[1:].numel() * use.site.saved("groups")
                size = min(size, _MOST_PATCH_ENTRIES.get(parameter.device.type, _MOST_ENTRIES * 4) // max(1, patches))
        size, among = max(1, size), range(self.count) if among is None else among
        return (slice(first, min(first + size, among.stop)) for first in among[::size])

    @torch.no_grad()
    def term(self, parameter: Tensor, use: Use, samples: slice) -> Term:
        """In float32 at least."""
        layout, dtype = self.layouts[use.place], flat_dtype([parameter])

        def rows(tensor: Tensor) -> Tensor:
            taken = layout.rows(tensor, self.count)[samples]
            return taken.to(dtype) if taken.is_floating_point() else taken

        term = use.formula.term(use.site, self.deltas[use.site.node], rows)
        if not use.is_direct:
            return Dense(torch.stack([_pulled_back(use, parameter, row).to(dtype) for row in term.dense()]))
        return of_transpose(term, use.site.shape) if use.is_transposed else term

    def dense(self, parameter: Tensor, among: range | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Some samples, and their gradients as (samples, entries). Nothing if the parameter is not reached."""
        for samples in self.chunks(parameter, among):
            if terms := [self.term(parameter, use, samples) for use in self.live_uses(parameter)]:
                yield samples, sum((term.dense() for term in terms[1:]), terms[0].dense())

    def products(self, parameter: Tensor, directions: Tensor) -> Tensor:
        """Of each gradient with each of the (k, entries) directions, as (k, samples)."""
        directions = directions.to(parameter.device, flat_dtype([parameter]))
        products = directions.new_zeros(len(directions), self.count)
        for samples in self.chunks(parameter):
            for use in self.live_uses(parameter):
                products[:, samples] += self.term(parameter, use, samples).products(directions)
        return products


def _pulled_back(use: Use, parameter: Tensor, gradient: Tensor) -> Tensor:
    """From the operand's gradient to the parameter's, through a part of the graph that no sample enters."""
    operand = GradientEdge(*use.site.node.next_functions[use.site.position])
    (pulled,) = unwatched_grad([operand], [parameter], [gradient.reshape(use.site.shape)], retain_graph=True)  # type: ignore[list-item]
    return with_memory(pulled).flatten()
