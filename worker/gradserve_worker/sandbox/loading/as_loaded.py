"""What the present job has made of its model, kept for explaining an error, which comes with no job."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from gradserve_common.protocol.fields import ModelRequest
from gradserve_common.wire.modules.placement import Placement
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.code.forgetting import after_job


@dataclass(frozen=True)
class Converting(Placement):
    """Remembers the dtypes of the floats that it has put into another."""

    converted: set[torch.dtype] = field(default_factory=set)

    def place(self, tensor: Tensor) -> Tensor:
        placed = super().place(tensor)
        if placed.dtype is not tensor.dtype and tensor.is_floating_point():
            self.converted.add(tensor.dtype)
        return placed


@dataclass(frozen=True)
class AsLoaded:
    model: nn.Module
    job: Job[ModelRequest]
    converted: set[torch.dtype]


_present: list[AsLoaded] = []


def remember(loaded: AsLoaded) -> None:
    _present[:] = [loaded]
    after_job.callback(_present.clear)


def as_loaded() -> AsLoaded | None:
    return _present[0] if _present else None
