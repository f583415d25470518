"""The part of an autograd graph that a backward pass would go through."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Node = Any  # torch's own annotation lacks most of what a node has
Edge = tuple[Node, int]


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
        # Operations are numbered as they are recorded; a leaf's number is the largest there is.
        self.sequence_nrs: set[int] = {node._sequence_nr() for node in seen}
        self.oldest = min(self.sequence_nrs, default=math.inf)

    def reaches(self, mark: object) -> bool:
        """A node may be in the graph for the sake of another of its outputs, as `unbind`'s is."""
        return self.marked.get(mark) in self.readers
