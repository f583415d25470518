"""A tensor that was computed from parameters before the job began, and has lost its way back to them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradserve_common.protocol.errors import JobFailure


class StaleTensor(Tensor):
    """May be replaced, measured or detached. Any use that a gradient would flow through fails the job."""

    label: str

    @classmethod
    def of(cls, values: Tensor, label: str) -> "StaleTensor":
        stale = Tensor._make_subclass(cls, values.detach(), True)
        stale.label = label
        return stale

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            # The forward of an autograd.Function records no graph, but differs from no_grad in this flag.
            hidden = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
            outputs = [args[0]] if func is Tensor.__setitem__ else tree_leaves(result)
            if not any(isinstance(out, Tensor) and (hidden or out.grad_fn is not None) for out in outputs):
                return result
        label = next(value.label for value in tree_leaves((args, kwargs)) if isinstance(value, cls))
        raise JobFailure(
            "invalid_model",
            f"{label} was computed from tensors that require a gradient before the job began, and is used without "
            "being computed again. The gradient through it would be lost.",
            "Compute it in forward, or store it with .detach() if it is meant to be a constant.",
            attribute=label,
        )
