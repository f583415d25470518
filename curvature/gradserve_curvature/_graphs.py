"""Looking into autograd's graph, and running it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradserve_curvature._errors import NotDifferentiableError
from gradserve_curvature._torch_internals import function_of, is_zeros_shorthand

_NO_DERIVATIVE = re.compile(r"derivative for '?([^']+?)'? is not implemented")
_NO_SECOND_DERIVATIVE = re.compile(r"double backward|differentiate twice", re.IGNORECASE)


def nodes_behind(tensors: Iterable[Tensor], short_of: Iterable[Tensor] = ()) -> Iterator[Any]:
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None, *(tensor.grad_fn for tensor in short_of)}
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def custom_nodes(loss: Tensor) -> list[Any]:
    """The nodes whose backward is written in Python, but for those that only carry a module's hooks."""
    return [
        node
        for node in nodes_behind([loss])
        if isinstance(node, BackwardCFunction) and type(node).__name__ != "BackwardHookFunctionBackward"
    ]


def differentiate(
    outputs: Sequence[Tensor], by: Sequence[Tensor], cotangents: Sequence[Tensor] | None = None, **options: bool
) -> list[Tensor | None]:
    """Dense vector-Jacobian products, with None for whatever the outputs do not depend on."""
    if not any(output.requires_grad for output in outputs):
        return [None] * len(by)
    try:
        return dense(torch.autograd.grad(outputs, by, cotangents, allow_unused=True, **options))
    except RuntimeError as error:
        refuse_if_underivable(error)
        raise


def pull_back(
    outputs: Sequence[Tensor | None], by: Sequence[Tensor], cotangents: Sequence[Tensor | None], **options: bool
) -> list[Tensor | None]:
    """As `differentiate`, where None stands for zeros and an output that has no graph is a constant."""
    pairs = zip(outputs, cotangents, strict=True)
    live = [(y, u) for y, u in pairs if y is not None and y.requires_grad and u is not None]
    return differentiate([y for y, _ in live], by, [u for _, u in live], **options)


def through_grad_fields(
    loss: Tensor, variables: Sequence[Tensor], others: Iterable[Tensor], *, retain_graph: bool
) -> list[Tensor | None]:
    """A custom backward may write `.grad` itself, as reentrant checkpoints do. `autograd.grad` would miss that."""
    in_graph = (node.variable for node in nodes_behind([loss]) if hasattr(node, "variable"))
    before = {tensor: tensor.grad for tensor in (*variables, *others, *in_graph)}
    try:
        for tensor in before:
            tensor.grad = None
        loss.backward(retain_graph=retain_graph)
        return dense(variable.grad for variable in variables)
    except RuntimeError as error:
        refuse_if_underivable(error)
        raise
    finally:
        for tensor, grad in before.items():
            tensor.grad = grad


def repeatable_vjp(
    root: Tensor, outputs: Sequence[Tensor], by: Sequence[Tensor], model: nn.Module
) -> Callable[[Sequence[Tensor | None]], list[Tensor | None]]:
    """u ↦ Jᵀu, on a graph that is kept. `root` leads to the graphs of all the outputs."""
    if not any(function_of(node).__name__ == "CheckpointFunction" for node in custom_nodes(root)):
        return partial(pull_back, outputs, by, retain_graph=True)

    def through_reentrant_checkpoints(u: Sequence[Tensor | None]) -> list[Tensor | None]:
        product = sum(((y * it).sum() for y, it in zip(outputs, u, strict=True) if it is not None), root)
        return through_grad_fields(product, by, model.parameters(), retain_graph=True)

    return through_reentrant_checkpoints


def dense(gradients: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [None if gradient is None else _with_memory(gradient) for gradient in gradients]


def _with_memory(gradient: Tensor) -> Tensor:
    if is_zeros_shorthand(gradient):  # autograd's shorthand for zeros cannot be added to in place, or saved
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def refuse_if_underivable(error: RuntimeError) -> None:
    """Torch reports a missing derivative in words only."""
    hint = "Write that step with other torch operations, or leave the parameters before it out of `params`."
    if missing := _NO_DERIVATIVE.search(str(error)):
        raise NotDifferentiableError(
            f"Torch has no derivative for {missing[1]}.", hint, operation=missing[1]
        ) from error
    if _NO_SECOND_DERIVATIVE.search(str(error)):
        raise NotDifferentiableError(f"An operation has no second derivative: {error}", hint) from error
