"""What a loss divides by, read from the last few nodes of its graph.

A loss is a sum of terms, each of which reduces some tensor to one number. Only a term's outermost mean is seen.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from gradserve_curvature._torch_internals import incoming_gradients, saved_by

Edge = tuple[Any, int]  # a node, and which of its outputs

_SAME_NUMBERS = frozenset(
    {"Neg", "Clone", "ToCopy", "View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias"}
)
_OF_WEIGHT_DECAY = _SAME_NUMBERS | {
    *("Add", "Sub", "Mul", "Div", "Pow", "Abs", "Exp", "Log", "Sqrt", "Sum", "Mean", "Stack", "Cat", "Select"),
    *("Norm", "LinalgVectorNorm"),
}
_SELECTIONS = frozenset({"Topk", "Sort", "Kthvalue", "Index", "IndexSelect", "MaskedSelect", "Gather", "Take"})
_LAYERS = frozenset({"Addmm", "Mm", "Bmm", "Linear", "Convolution", ""})
_MEAN, _SUM = 1, 2  # torch's numbers for a loss's reduction


@dataclass(frozen=True)
class Reduction:
    """One term of a loss."""

    count: float | None = None
    """What it divides by. None for a sum, and for what cannot be read."""
    last_divisor: float | None = None
    """Of the outermost division."""
    is_sum: bool = False
    is_certain: bool = True
    """False for a sum that may hide a mean, as one of entries that were scaled first does."""
    of_labels: bool = False
    is_weighted: bool = False
    """By class weights, or by leaving labels out."""
    of_pairs: bool = False


def reductions_in(loss: Tensor, length: int) -> list[Reduction]:
    """The terms that depend on a batch of so many samples, from left to right. Weight decay is not among them."""
    found: list[Reduction] = []
    waiting: list[tuple[Edge, Reduction]] = [((loss.grad_fn, loss.output_nr), Reduction())] if loss.grad_fn else []
    seen: set[Edge] = set()
    while waiting:
        edge, term = waiting.pop()
        if edge not in seen:
            seen.add(edge)
            sources, term = _step_back(edge, term, length)
            waiting += [(source, term) for source in reversed(sources)]
            if not sources and not _is_of_parameters_alone(edge):
                found.append(term)
    return found


def selects_entries(loss: Tensor) -> bool:
    """Whether, after the last layer, the loss picks some of what it could score, as one of the hardest samples does."""
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if _kind(node) in _SELECTIONS:
            return True
        if node is not None and _kind(node) not in _LAYERS:
            waiting += [source for source, _ in node.next_functions if source not in seen]
            seen.update(source for source, _ in node.next_functions)
    return False


def _step_back(edge: Edge, term: Reduction, length: int) -> tuple[list[Edge], Reduction]:
    """The edges that this node is linear in, and what it adds to the term. No edges once the term is known."""
    node, kind, size = edge[0], _kind(edge[0]), _size(edge)
    sources = list(_sources(node))
    if kind in _SAME_NUMBERS or (kind in ("Add", "Sub") and size == 1) or (kind == "Stack" and _are_numbers(sources)):
        return sources, term
    if kind == "Mul" and size == 1:
        factors = [source for source in sources if not _is_of_parameters_alone(source)]
        if len(factors) == 1:
            return factors, replace(term, is_certain=False)
    if kind == "Div" and (divisor := _constant_divisor(node)) is not None:
        return sources, replace(_divided(term, divisor), last_divisor=term.last_divisor or divisor)
    if kind == "Sum":
        return sources, replace(term, is_sum=True, of_pairs=_is_of_pairs(sources[0], length))
    if kind == "Mean":
        return [], replace(_divided(term, _size(sources[0]) / (size or 1)), of_pairs=_is_of_pairs(sources[0], length))
    if kind.endswith(("Loss", "Loss2D")) or kind.startswith("BinaryCrossEntropy"):
        return [], _of_criterion(node, kind, term)
    return [], replace(term, is_certain=False)


def _of_criterion(node: Any, kind: str, term: Reduction) -> Reduction:
    reduction = None if kind == "CtcLoss" else saved_by(node, "reduction")
    if reduction not in (_MEAN, _SUM):
        return replace(term, is_certain=False)
    shape = _shape(node.next_functions[0]) if node.next_functions[0][0] else saved_by(node, "self").shape
    count = float(math.prod(shape[:-1] if kind.startswith("Multi") else shape))
    if kind.startswith("Nll"):
        count = float(saved_by(node, "total_weight"))
        term = replace(term, of_labels=True, is_weighted=count != saved_by(node, "target").numel())
    return _divided(term, count) if reduction == _MEAN else replace(term, is_sum=True)


def _divided(term: Reduction, divisor: float) -> Reduction:
    return replace(term, count=divisor if term.count is None else term.count * divisor)


def _constant_divisor(node: Any) -> float | None:
    if any(source is not None for source, _ in node.next_functions[1:]):
        return None
    divisor = saved_by(node, "other")
    if isinstance(divisor, Tensor):
        divisor = divisor.item() if divisor.numel() == 1 else None
    return abs(divisor) if isinstance(divisor, int | float) else None


def _is_of_pairs(edge: Edge, length: int) -> bool:
    """Whether these are entries of a table that has the samples on both axes."""
    if _kind(edge[0]) in ("Index", "MaskedSelect"):
        edge = edge[0].next_functions[0]
    return length > 1 and _shape(edge)[:2] == (length, length)


def _is_of_parameters_alone(edge: Edge) -> bool:
    waiting, seen = [edge], {edge}
    while waiting:
        edge = waiting.pop()
        if isinstance(getattr(edge[0], "variable", None), nn.Parameter):
            continue
        sources = list(_sources(edge[0]))
        if _kind(edge[0]) not in _OF_WEIGHT_DECAY or _size(edge) > sum(map(_size, sources)):  # it has met the batch
            return False
        waiting += [source for source in sources if source not in seen]
        seen.update(sources)
    return True


def _sources(node: Any) -> Iterator[Edge]:
    return (source for source in node.next_functions if source[0] is not None)


def _are_numbers(edges: list[Edge]) -> bool:
    return all(_size(edge) == 1 for edge in edges)


def _kind(node: Any) -> str:
    """Such as `Mean`, for `MeanBackward1`. A custom Function has none, whatever its name."""
    kind, _, number = type(node).__name__.rpartition("Backward")
    return kind if number.isdecimal() else ""


def _shape(edge: Edge) -> tuple[int, ...]:
    node, output = edge
    described = node.variable if hasattr(node, "variable") else incoming_gradients(node)[output]
    return () if getattr(described, "is_nested_tensor", False) else tuple(described.shape)


def _size(edge: Edge) -> int:
    return math.prod(_shape(edge))
