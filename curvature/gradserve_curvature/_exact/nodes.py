"""Walking autograd's graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradserve_curvature._torch_internals import function_of


def nodes_behind(tensors: Iterable[Tensor], short_of: Iterable[Tensor] = ()) -> Iterator[Any]:
    return nodes_from([tensor.grad_fn for tensor in tensors], [tensor.grad_fn for tensor in short_of])


def nodes_from(roots: Iterable[Any], short_of: Iterable[Any] = ()) -> Iterator[Any]:
    waiting, seen = list(roots), {None, *short_of}
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            yield node
            for following, _ in node.next_functions:
                waiting.append(following)


def root_of(output: Any) -> Any:
    """The node of a tensor or of a `GradientEdge`."""
    return output.grad_fn if isinstance(output, Tensor) else output.node


def is_custom(node: Any) -> bool:
    """Whether its backward is written in Python, does more than carry a module's hooks, and is not a `Rule`'s."""
    return (
        isinstance(node, BackwardCFunction)
        and type(node).__name__ != "BackwardHookFunctionBackward"
        and function_of(node).__module__ != "gradserve_curvature._rules.rule"
    )


def needs_audit(custom_node: Any) -> bool:
    """A Function whose class sets `twice_differentiable = True` is taken at its word."""
    return is_custom(custom_node) and not getattr(function_of(custom_node), "twice_differentiable", False)
