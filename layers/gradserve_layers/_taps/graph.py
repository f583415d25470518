"""The part of an autograd graph that a backward pass would go through."""

import math
from collections import defaultdict
from collections.abc import Iterable, Set
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradserve_layers._torch_internals import number_of

Node = Any  # torch's own annotation lacks most of what a node has
Edge = tuple[Node, int]

_SPARSE_READERS = ("EmbeddingBackward0", "EmbeddingBagBackward0", "GatherBackward0")


class Graph:
    """What lies behind `roots`.

    A reference to a node keeps all that is behind it alive. So whoever must find an edge again leaves a mark in its
    node's `metadata`, as `metadata[mark] = output_nr`, and looks the mark up in `marked`.
    """

    def __init__(self, roots: Iterable[Tensor]) -> None:
        self.readers: dict[Edge, list[Node]] = defaultdict(list)
        self.marked: dict[object, Edge] = {}
        for root in roots:
            if root.requires_grad:
                edge = get_gradient_edge(root)
                self.readers[edge.node, edge.output_nr].append(None)
        seen = {node for node, _ in self.readers}
        waiting = list(seen)
        while waiting:
            node = waiting.pop()
            self.marked.update((mark, (node, output)) for mark, output in node.metadata.items())
            for behind, output in node.next_functions:
                if behind is not None:
                    self.readers[behind, output].append(node)
                    if behind not in seen:
                        seen.add(behind)
                        waiting.append(behind)
        self.nodes: set[Node] = seen

    def has_operation_before(self, count: int, besides: Set[Node] = frozenset()) -> bool:
        """Whether one was recorded before this thread had recorded `count`.

        Each thread has a count of its own, and on a GPU `create_graph=True` records on the device's thread. Such a
        node can have a small number, but it reads a later one, or is connected to one that does.
        """
        if count <= self._lowest_number:  # as for each of many abandoned forward passes
            return False
        early = {node for node in self._operations if number_of(node) < count}
        neighbours: dict[Node, list[Node]] = defaultdict(list)
        foreign = []
        for node in early:
            for behind, _ in node.next_functions:
                if behind in early:
                    neighbours[node].append(behind)
                    neighbours[behind].append(node)
                elif behind in self._operations:
                    foreign.append(node)
        while foreign:
            if (node := foreign.pop()) in early:
                early.remove(node)
                foreign += neighbours[node]
        return not early <= besides

    @cached_property
    def _lowest_number(self) -> float:
        return min(map(number_of, self._operations), default=math.inf)

    @cached_property
    def _operations(self) -> set[Node]:
        return {node for node in self.nodes if not hasattr(node, "variable")}

    def may_give_sparse(self, mark: object) -> bool:
        """Whether the gradient that reaches the mark may be a sparse one."""
        readers = self.readers.get(self.marked[mark], ()) if mark in self.marked else ()
        return any(reader is not None and reader.name() in _SPARSE_READERS for reader in readers)

    def reaches(self, mark: object) -> bool:
        """A node may be in the graph for the sake of another of its outputs, as `unbind`'s is."""
        return self.marked.get(mark) in self.readers
