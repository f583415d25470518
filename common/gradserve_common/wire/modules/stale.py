"""A tensor that was computed from parameters before the job began, and has lost its way back to them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.wire.torch_internals import in_custom_forward, pytree, without_subclasses, wrap_as


class StaleTensor(Tensor):
    """May be replaced, measured or detached. Any use that a gradient would flow through fails the job."""

    label: str

    @classmethod
    def of(cls, values: Tensor, label: str) -> "StaleTensor":
        stale = wrap_as(cls, values.detach(), True)
        stale.label = label
        return stale

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with without_subclasses():
            result = func(*args, **(kwargs or {}))
            hidden = in_custom_forward()
            outputs = [args[0]] if func is Tensor.__setitem__ else pytree.tree_leaves(result)
            if not any(isinstance(out, Tensor) and (hidden or out.grad_fn is not None) for out in outputs):
                return result
        label = next(value.label for value in pytree.tree_leaves((args, kwargs)) if isinstance(value, cls))
        raise JobFailure(
            "invalid_model",
            f"{label} was computed from tensors that require a gradient before the job began, and is used without "
            "being computed again. The gradient through it would be lost.",
            "Compute it in forward, or store it with .detach() if it is meant to be a constant.",
            attribute=label,
        )
