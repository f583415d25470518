"""Looking into autograd's graph, and running it."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from gradserve_curvature._errors import NotDifferentiableError
from gradserve_curvature._exact import is_custom, mend, mend_once, unwatched_grad
from gradserve_curvature._exact import nodes_behind as nodes_behind
from gradserve_curvature._tensors.sums import with_memory
from gradserve_curvature._torch_internals import function_of

_NO_DERIVATIVE = re.compile(r"derivative for '?([^']+?)'? is not implemented")
_ILL_DEFINED = re.compile(r"(\w+)_backward: .* ill-defined")
_WRITES_IN_PLACE = re.compile(r"(\w+)\(\): functions with out=")
_NO_FORWARD_MODE = re.compile(r"forward AD with (\S+) that does not support it")
_NO_SECOND_DERIVATIVE = re.compile(r"double backward|differentiate twice", re.IGNORECASE)


def custom_nodes(loss: Tensor) -> list[Any]:
    """The nodes whose backward is written in Python, but for those that only carry a module's hooks."""
    return list(filter(is_custom, nodes_behind([loss])))


def is_reentrant_checkpoint(node: Any) -> bool:
    """Of a custom node. `autograd.grad` cannot pass through one."""
    return bool(function_of(node).__name__ == "CheckpointFunction")


def differentiate(
    outputs: Sequence[Tensor], by: Sequence[Tensor], cotangents: Sequence[Tensor] | None = None, **options: bool
) -> list[Tensor | None]:
    """Dense vector-Jacobian products, with None for whatever the outputs do not depend on."""
    mend_once(outputs, order=2 if options.get("create_graph") else 1)
    return _run(outputs, by, cotangents, options)


def pull_back(
    outputs: Sequence[Tensor | None], by: Sequence[Tensor], cotangents: Sequence[Tensor | None], **options: bool
) -> list[Tensor | None]:
    """As `differentiate`, on a graph that is mended. None stands for zeros, and an output with no graph is constant."""
    pairs = zip(outputs, cotangents, strict=True)
    live = [(y, u) for y, u in pairs if y is not None and y.requires_grad and u is not None]
    return _run([y for y, _ in live], by, [u for _, u in live], options)


def _run(
    outputs: Sequence[Tensor], by: Sequence[Tensor], cotangents: Sequence[Tensor] | None, options: dict[str, bool]
) -> list[Tensor | None]:
    if not any(output.requires_grad for output in outputs):
        return [None] * len(by)
    try:
        return dense(unwatched_grad(outputs, by, cotangents, allow_unused=True, **options))
    except RuntimeError as error:
        refuse_if_underivable(error)
        raise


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
    if not any(map(is_reentrant_checkpoint, mend([root], order=1))):
        return partial(pull_back, outputs, by, retain_graph=True)

    def through_reentrant_checkpoints(u: Sequence[Tensor | None]) -> list[Tensor | None]:
        product = sum(((y * u_y).sum() for y, u_y in zip(outputs, u, strict=True) if u_y is not None), root)
        return through_grad_fields(product, by, model.parameters(), retain_graph=True)

    return through_reentrant_checkpoints


def dense(gradients: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [None if gradient is None else with_memory(gradient) for gradient in gradients]


def refuse_if_underivable(error: RuntimeError) -> None:
    """Torch reports a missing derivative in words only."""
    if isinstance(error, NotDifferentiableError):
        return
    hint = "Write that step with other torch operations, or leave the parameters before it out of `params`."
    if missing := _NO_DERIVATIVE.search(str(error)):
        raise NotDifferentiableError(
            f"Torch has no derivative for {missing[1]}.", hint, operation=missing[1]
        ) from error
    if _NO_SECOND_DERIVATIVE.search(str(error)):
        raise NotDifferentiableError(f"An operation has no second derivative: {error}", hint) from error
    if missing := _NO_FORWARD_MODE.search(str(error)):
        raise NotDifferentiableError(
            f"Torch has no forward-mode derivative for {missing[1]}.",
            "Take that derivative in reverse mode, with torch.autograd.grad or torch.func.vjp.",
            operation=missing[1],
        ) from error
    if written := _WRITES_IN_PLACE.match(str(error)):
        raise NotDifferentiableError(
            f"Torch has no derivative for {written[1]} with out=, which the model or a custom backward calls.",
            "Leave out= out, or replace the layer with plain torch operations.",
            operation=written[1],
        ) from error
    if ill_defined := _ILL_DEFINED.match(str(error)):
        raise NotDifferentiableError(
            f"{ill_defined[1]} has no derivative here. Torch says: {error}",
            "Make the loss independent of each vector's phase, and keep the eigenvalues or singular values apart.",
            operation=ill_defined[1],
        ) from error
