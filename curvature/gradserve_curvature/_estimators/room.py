"""What an estimator will hold for itself, whatever the batches. It says so before it allocates any of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from gradserve_curvature._errors import ModelError
from gradserve_curvature._estimators.products import SymmetricOperator
from gradserve_curvature._tensors.free_memory import total_memory

_MIB = 2**20
SURELY_FITS = 256 * _MIB


@dataclass(frozen=True)
class Workspace:
    """The least memory that an estimator needs for its own vectors.

    Args:
        bytes: How much.
        asked: What decides it, as in "trace with max_products=500".
        cure: What to change so that it needs less.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> told = []
        >>> with watching_workspaces(told.append):
        ...     result = eigen(matrix)
        >>> told[0].asked
        'eigen with k=1'
    """

    bytes: int
    asked: str
    cure: str


_watcher: ContextVar[Callable[[Workspace], None] | None] = ContextVar("workspace watcher", default=None)


@contextmanager
def watching_workspaces(watcher: Callable[[Workspace], None]) -> Iterator[None]:
    """Within it, each estimator tells `watcher` what it is about to allocate. To refuse that, raise.

    Args:
        watcher: Is given each `Workspace`.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> told = []
        >>> with watching_workspaces(told.append):
        ...     result = eigen(matrix)
        >>> told[0].asked
        'eigen with k=1'
    """
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def make_room(op: SymmetricOperator, asked: str, fewer: str, *, vectors: int, host_bytes: int = 0) -> None:
    """Refuses what could never fit. `host_bytes` are those of the small matrices, which stay on the CPU."""
    on_device = vectors * op.size * op.dtype.itemsize
    cure = f"{fewer}, or choose fewer parameters with params."
    workspace = Workspace(on_device + (host_bytes if op.device.type == "cpu" else 0), asked, cure)
    if (watcher := _watcher.get()) is not None:
        watcher(workspace)
    for needed, device in ((workspace.bytes, op.device), (host_bytes, torch.device("cpu"))):
        if needed > SURELY_FITS and (total := total_memory(device)) and needed > total:
            raise ModelError(
                f"{asked} needs at least {needed // _MIB:,} MiB for its own vectors, "
                f"and {device} has {total // _MIB:,} MiB in all.",
                cure,
                needed=needed,
            )
