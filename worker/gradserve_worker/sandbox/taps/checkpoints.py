"""A reentrant checkpoint runs its modules with no graph. The other kind has the same gradients, and can be tapped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint


@contextmanager
def with_graphs_in_checkpoints() -> Iterator[None]:
    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if not torch.is_grad_enabled() or not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            # A reentrant checkpoint then cuts the graph, and the model's gradient is to stay what it is.
            return super(CheckpointFunction, CheckpointFunction).apply(function, preserve_rng_state, *args)  # type: ignore[no-untyped-call]
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)

    replaced: Any = CheckpointFunction
    replaced.apply = staticmethod(apply)
    try:
        yield
    finally:
        del replaced.apply
