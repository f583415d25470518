"""The one evaluation of the cell that autograd records, and everything that it depends on.

The cell reads each tensor through a view that is made for this evaluation alone. A derivative by that view is a
partial one, even where one input was computed from another, and taking it runs none of the tensor's hooks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.overrides import TorchFunctionMode

from gradserve_layers._deq.cell import SteadyCell
from gradserve_layers._deq.graph import Graph, fresh_input, is_fresh_input
from gradserve_layers._errors import InputError
from gradserve_layers._torch_internals import number_of, parameter_table, pytree


@dataclass(frozen=True)
class Recording:
    graph: Graph  # from the state and then the dependencies, to the outputs
    outputs: list[Tensor]
    dependencies: list[Tensor]
    complete: bool  # false if the cell also read a tensor where no view could be put in its place


class _Views(TorchFunctionMode):
    """Puts views in the place of the tensors in `closure`."""

    def __init__(self, closure: dict[int, Tensor]) -> None:
        super().__init__()
        self.closure = dict(closure)
        self.made: dict[int, tuple[Tensor, Tensor]] = {}

    def of(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        if id(tensor) not in self.made:
            # A DEQ around this one puts its own view in the place of the tensor only where an operator reads it.
            dependency = _alias(tensor) if id(tensor) in self.closure else tensor
            self.made[id(tensor)] = dependency, _alias(dependency)
        return self.made[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():
            args, kwargs = pytree.tree_map_only(
                Tensor, lambda tensor: self.of(tensor) if id(tensor) in self.closure else tensor, (args, kwargs)
            )
        return func(*args, **(kwargs or {}))


def _alias(tensor: Tensor) -> Tensor:
    """Unlike `view_as`, it passes on a sparse gradient."""
    return tensor[...] if tensor.layout == torch.strided else tensor.clone()


def record(cell: SteadyCell, z: Sequence[Tensor], x: Any) -> Recording:
    state = [fresh_input(part) for part in z]
    views = _Views(cell.reads.tensors)
    x = pytree.tree_map_only(Tensor, views.of, x)
    # What the cell keeps of this evaluation is cut off from the fixed point. It then gets another, from the caller.
    evaluate = cell.rehearse if cell.keeps_tensors else cell.final
    # Parameters are swapped in their modules, which also reaches TorchScript and a custom Function's arguments.
    with _parameters_replaced(cell.modules, views.of), views if views.closure else nullcontext():
        outputs = evaluate(state, x)
    outputs = [output.to(part.dtype) for output, part in zip(outputs, z, strict=True)]

    state_edges = [get_gradient_edge(part) for part in state]
    candidates = [(tensor, get_gradient_edge(view)) for tensor, view in views.made.values()]
    known = {edge.node for edge in state_edges} | {edge.node for _, edge in candidates}
    roots = [get_gradient_edge(output) for output in outputs if output.requires_grad]
    ends = _ends(roots, known, since=number_of(state_edges[0].node))
    used = [(tensor, edge) for tensor, edge in candidates if edge.node in ends]
    graph = Graph.of(outputs, [*state_edges, *(edge for _, edge in used)])
    return Recording(graph, outputs, [tensor for tensor, _ in used], complete=ends <= known)


@contextmanager
def _parameters_replaced(modules: Iterable[nn.Module], replacement: Callable[[Tensor], Any]) -> Iterator[None]:
    slots = [(parameter_table(m), name, p) for m in modules for name, p in parameter_table(m).items() if p is not None]
    try:
        for parameters, name, parameter in slots:
            if not nn.parameter.is_lazy(parameter):
                parameters[name] = replacement(parameter)
        yield
    finally:
        for parameters, name, parameter in slots:
            parameters[name] = parameter


def _ends(outputs: Iterable[GradientEdge], known: set[Node], since: int) -> set[Node]:
    """Where the paths back from `outputs` end: at a known node, or at a leaf. The recording began with node `since`."""
    pending = [edge.node for edge in outputs]
    seen, ends = set(pending), set()
    while pending:
        node = pending.pop()
        if node not in known and is_fresh_input(node) and number_of(node) > since:
            continue  # the state of a DEQ inside the cell
        if node.name() == "CheckpointFunctionBackward" and number_of(node) > since:
            raise InputError(
                "The DEQ's cell has a reentrant checkpoint, through which the adjoint solve cannot take derivatives.",
                "Pass use_reentrant=False, or drop the checkpoint: the layer records only one evaluation anyway.",
            )
        if node in known or not node.next_functions:
            ends.add(node)
            continue
        earlier = {before for before, _ in node.next_functions if before is not None} - seen
        seen |= earlier
        pending += earlier
    return ends
