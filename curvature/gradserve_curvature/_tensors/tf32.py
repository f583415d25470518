"""Turns off TF32 and its like, which keep three digits of a float32.

Torch has old switches and new ones for each operation, and raises on reading an old one that the new disagree with.
Models do read them, as through `cudnn.flags()`, so both are set.
"""

from contextlib import ExitStack, suppress
from typing import Any

import torch

_FULL = ("ieee", "none")


def use_full_precision(undo: ExitStack, *, on_cpu: bool) -> None:
    backends: Any = torch.backends
    operations = (backends.mkldnn.conv,) if on_cpu else (backends.cudnn.conv, backends.cudnn.rnn)
    matmuls = backends.mkldnn.matmul, backends.cuda.matmul
    if _is_reduced(matmuls[0] if on_cpu else matmuls[1]):
        _keep_settings(undo, matmuls)
        with suppress(RuntimeError):  # the caller has mixed the two already
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        _set_full(matmuls)
    if any(map(_is_reduced, operations)):
        _keep_settings(undo, operations)
        if not on_cpu:
            with suppress(RuntimeError):
                undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
                backends.cudnn.allow_tf32 = False
            # What the old switch leaves to, each time that `flags()` puts it back.
            _keep_settings(undo, (backends.cudnn,))
            _set_full((backends.cudnn,))
        _set_full(operations)


def _is_reduced(operation: Any) -> bool:
    return operation.fp32_precision not in _FULL


def _keep_settings(undo: ExitStack, operations: tuple[Any, ...]) -> None:
    for operation in operations:
        undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)


def _set_full(operations: tuple[Any, ...]) -> None:
    for operation in filter(_is_reduced, operations):
        operation.fp32_precision = "ieee"
