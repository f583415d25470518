"""Tells the library's own backward passes from those that the user's code starts."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor


class _NextPass(threading.local):
    is_ours = False


_next_pass = _NextPass()


def unwatched_grad(
    outputs: Sequence[Tensor], by: Sequence[Tensor], cotangents: Sequence[Tensor] | None = None, **options: bool
) -> tuple[Tensor, ...]:
    """`torch.autograd.grad` on a graph that needs no more mending. Passes that it starts in turn are watched."""
    _next_pass.is_ours = True
    try:
        return torch.autograd.grad(outputs, by, cotangents, **options)
    finally:
        _next_pass.is_ours = False


def starting_own_pass() -> bool:
    """Ask once, as a pass starts."""
    is_ours, _next_pass.is_ours = _next_pass.is_ours, False
    return is_ours
