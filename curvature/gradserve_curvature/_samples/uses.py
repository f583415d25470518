"""Where in autograd's graph a parameter meets the samples."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradserve_curvature._autograd.graphs import is_reentrant_checkpoint, nodes_behind
from gradserve_curvature._exact import is_custom
from gradserve_curvature._samples.formulas import FORMULAS, Formula, Site
from gradserve_curvature._torch_internals import incoming_gradients, saved_by

Place = tuple[int, int]  # a node's number in the graph, and an operand's position. Like graphs have the same places.

_CASTS, _RESHAPES = ("ToCopyBackward0",), ("UnsafeViewBackward0", "ViewBackward0")
# With these a batch's values decide which rows are whose, as when padding is dropped or tokens go to experts.
_ROUTERS = ("Index", "MaskedSelect", "MaskedScatter", "Scatter", "PackPadded", "Gather", "Take", "Sort", "Topk")


@dataclass(frozen=True, eq=False)
class Use:
    site: Site
    place: Place
    formula: Formula
    is_direct: bool
    """Whether the operand is the parameter, at most cast or transposed. Else it is computed from it, as a slice is."""
    is_transposed: bool

    @property
    def rows(self) -> int:
        shape = self.site.output_shape
        return type(shape)(shape[axis] for axis in self.formula.row_axes(self.site)).numel()


class Graph:
    def __init__(self, roots: Sequence[Tensor]) -> None:
        self._numbers = {node: number for number, node in enumerate(nodes_behind(roots))}
        self._roots = {root.grad_fn for root in roots}
        self._readers: dict[Any, list[tuple[Any, int]]] = defaultdict(list)
        for node in self._numbers:
            for position, (source, _) in enumerate(node.next_functions):
                self._readers[source].append((node, position))
        self._leaves = {node.variable: node for node in self._numbers if hasattr(node, "variable")}
        self.routes_rows = any(kind.__name__.startswith(_ROUTERS) for kind in set(map(type, self._numbers)))
        custom = list(filter(is_custom, self._numbers))
        self.has_custom_nodes, self.is_reentrant = bool(custom), any(map(is_reentrant_checkpoint, custom))

    def outline(self) -> tuple[object, ...]:
        """With the shapes, since rows that were chosen from a tensor with no gradient leave no other sign."""
        return tuple((type(node), *(tuple(g.shape) for g in incoming_gradients(node))) for node in self._numbers)

    def uses(self, parameter: Tensor, has_samples: Callable[[Use], bool]) -> list[Use] | None:
        """On each way from the parameter, the first operand that `has_samples`. None if some way has none."""
        if parameter not in self._leaves:
            return []
        uses, seen = [], set()
        waiting = [(self._leaves[parameter], True, False)]
        while waiting:
            node, is_direct, is_transposed = waiting.pop()
            if node in self._roots:
                return None
            for reader, position in self._readers[node]:
                if formula := FORMULAS.get(reader.name(), {}).get(position):
                    place = self._numbers[reader], position
                    use = Use(Site(reader, position), place, formula, is_direct, is_transposed)
                    if has_samples(use):
                        uses.append(use)
                        continue
                if reader not in seen:
                    seen.add(reader)
                    transposes = _transposes(reader, parameter)
                    stays_direct = is_direct and (transposes or reader.name() in _CASTS)
                    waiting.append((reader, stays_direct, is_transposed != transposes))
        return uses

    def reaches(self, parameter: Tensor) -> bool:
        """A reentrant checkpoint hides what it reads."""
        return parameter in self._leaves or self.is_reentrant

    def first_readers(self, parameter: Tensor) -> list[str]:
        """For messages."""
        readers = self._readers[self._leaves.get(parameter)] if parameter in self._leaves else []
        return sorted({reader.name().partition("Backward")[0] for reader, _ in readers})

    def shifts_of(self, weight: Use) -> Iterator[Place]:
        """Where a bias would be added to all of this use's output, and to nothing else."""
        site, name = weight.site, weight.site.node.name()
        if (name, site.position) == ("AddmmBackward0", 2):
            yield weight.place[0], 0
        elif name == "ConvolutionBackward0" and site.position == 1 and not site.saved("transposed"):
            yield weight.place[0], 2
        elif (name, site.position) == ("MmBackward0", 1):  # `linear` adds its bias apart if its input has gaps
            readers = self._readers[site.node]
            while len(readers) == 1 and readers[0][0].name() in _RESHAPES:
                readers = self._readers[readers[0][0]]
            if len(readers) == 1 and readers[0][0].name() == "AddBackward0":
                added = Site(readers[0][0], 1 - readers[0][1])
                shape = added.output_shape
                if (shape[-1:], shape.numel()) == (site.output_shape[-1:], site.output_shape.numel()):
                    yield self._numbers[added.node], added.position


def _transposes(node: Any, parameter: Tensor) -> bool:
    if parameter.ndim != 2:
        return False
    if node.name() == "PermuteBackward0":
        return [axis % 2 for axis in saved_by(node, "dims")] == [1, 0]
    if node.name() == "TransposeBackward0":
        return bool((saved_by(node, "dim0") + saved_by(node, "dim1")) % 2)
    return bool(node.name() == "TBackward0")
