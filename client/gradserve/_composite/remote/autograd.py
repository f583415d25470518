"""A remote call in the local graph: one Function for each order of derivative."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradserve._composite.remote.call import RemoteCall
from gradserve.errors import NotDifferentiable

Parts = tuple[Tensor | None, ...]


def run(call: RemoteCall) -> Any:
    return call.output(_apply(RemoteOutput, call, *call.variables))


class RemoteOutput(Function):
    @staticmethod
    def forward(ctx: Any, call: RemoteCall, *variables: Tensor) -> Parts:
        outputs, differentiable = call.forward()
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(part for part, flag in zip(outputs, differentiable, strict=True) if not flag))
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(*variables)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Parts:
        given = {number: part for number, part in enumerate(cotangents) if part is not None}
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        if not torch.is_grad_enabled():  # the service has the values as they were, whatever has changed here since
            return None, *ctx.call.gradient(given)
        return None, *_apply(RemoteGradient, ctx.call, list(given), *ctx.saved_tensors, *given.values())


class RemoteGradient(Function):
    """Of the point: the variables, then the cotangents of the outputs with these numbers."""

    @staticmethod
    def forward(ctx: Any, call: RemoteCall, numbers: list[int], *point: Tensor) -> Parts:
        ctx.call, ctx.numbers = call, numbers
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*point)
        gradient = call.gradient(dict(zip(numbers, point[-len(numbers) :], strict=True)))
        ctx.reached = [part is not None for part in gradient] + [True] * len(numbers)
        return tuple(gradient)

    @staticmethod
    def backward(ctx: Any, *vector: Tensor | None) -> Parts:
        if all(part is None for part in vector):
            return (None,) * len(ctx.needs_input_grad)
        point, count = ctx.saved_tensors, len(ctx.numbers)
        multiply = partial(ctx.call.hessian_product, dict(zip(ctx.numbers, point[-count:], strict=True)))
        product = _apply(RemoteProduct, multiply, _apply(ThirdOrder, *point), *vector, *[None] * count)
        return None, None, *(part if reached else None for part, reached in zip(product, ctx.reached, strict=True))


class RemoteProduct(Function):
    """Linear in the vector, and symmetric, so it is its own backward. `torch.autograd.functional.hvp` needs that."""

    @staticmethod
    def forward(
        ctx: Any, multiply: Callable[[Sequence[Tensor | None]], list[Tensor]], point: Tensor, *vector: Tensor | None
    ) -> Parts:
        ctx.multiply, ctx.point = multiply, point
        return tuple(multiply(vector))

    @staticmethod
    def backward(ctx: Any, *vector: Tensor) -> Parts:
        product = _apply(RemoteProduct, ctx.multiply, ctx.point, *vector)
        needed = zip(product, ctx.needs_input_grad[2:], strict=True)
        return None, torch.zeros_like(ctx.point), *(part if is_needed else None for part, is_needed in needed)


class ThirdOrder(Function):
    """Stands for the point in a product, so that autograd comes here only if it needs the derivative by the point."""

    @staticmethod
    def forward(ctx: Any, *point: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Parts:
        raise NotDifferentiable(
            "A remote module has derivatives to the second order, and this backward pass needs the third.",
            hint="Compute it with the model itself, or in the objective of a client.grad or client.hvp job.",
        )


def _apply(function: Any, *arguments: Any) -> Any:
    return function.apply(*arguments)  # torch gives it no types
