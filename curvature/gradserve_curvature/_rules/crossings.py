"""Second derivatives that add nothing to the Hessian's diagonal, and so only noise to an estimate of it.

A layer y = B(x, w) adds ⟨g, B(ẋ, ẇ)⟩ to the Hessian: entries that cross a parameter behind x with one behind w. If no
parameter is behind both, they lie outside every parameter's own block. Early in training they are most of the noise.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from graphlib import TopologicalSorter
from operator import or_
from typing import Any, TypeVar

from torch import Tensor

from gradserve_curvature._exact import is_custom, nodes_behind
from gradserve_curvature._rules.bilinear import Bilinear
from gradserve_curvature._rules.rule import is_rules_gradient
from gradserve_curvature._torch_internals import function_of

_OURS = "gradserve_curvature."
_Vector = TypeVar("_Vector")
_Product = TypeVar("_Product")


class Crossings:
    """Whether a matrix's products have those entries. The same graphs serve either way."""

    def __init__(self) -> None:
        self.are_left_out = False

    @contextmanager
    def left_out(self) -> Iterator[None]:
        before, self.are_left_out = self.are_left_out, True
        try:
            yield
        finally:
            self.are_left_out = before

    def switching(self, hessian: Callable[[_Vector], _Product], loss: Tensor) -> Callable[[_Vector], _Product]:
        find_layers = cache(partial(_layers_with_separate_factors, loss))

        def multiply(vector: _Vector) -> _Product:
            layers = find_layers() if self.are_left_out else []
            for layer in layers:
                layer.crosses = False
            try:
                return hessian(vector)
            finally:
                for layer in layers:
                    layer.crosses = True

        return multiply


def _layers_with_separate_factors(loss: Tensor) -> list[Bilinear]:
    sources = {node: [source for source, _ in node.next_functions if source] for node in nodes_behind([loss])}
    if any(map(_is_opaque, sources)):
        return []
    leaves_behind: dict[Any, int] = {None: 0}  # a bit for each leaf
    leaf_count, layers, tied = 0, {}, set()
    for node in TopologicalSorter(sources).static_order():
        leaves_behind[node] = reduce(or_, (leaves_behind[source] for source in sources[node]), 0)
        if not sources[node]:
            leaves_behind[node], leaf_count = 1 << leaf_count, leaf_count + 1
        if isinstance(layer := getattr(node, "rule", None), Bilinear):
            (x, _), (w, _), *_ = node.next_functions
            layers[id(layer)] = layer
            if leaves_behind[x] & leaves_behind[w]:
                tied.add(id(layer))
    return [layer for key, layer in layers.items() if key not in tied]


def _is_opaque(node: Any) -> bool:
    """A user's Function may hide parameters. And where the loss holds a gradient, a crossing is a first derivative."""
    return is_rules_gradient(node) or (is_custom(node) and not function_of(node).__module__.startswith(_OURS))
