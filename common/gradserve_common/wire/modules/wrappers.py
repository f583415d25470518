"""Stand-ins for the wrappers that cannot run in a sandbox. They keep the names of the parameters inside."""

from typing import Any

from torch import nn


class Uncompiled(nn.Module):
    """What `torch.compile(model)` returned, run eagerly."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        inner = vars(self).get("_modules", {}).get("_orig_mod")
        if inner is None or name.startswith("__"):
            raise AttributeError(name)
        return inner if name == "_orig_mod" else getattr(inner, name)


class Undistributed(nn.Module):
    """A `DistributedDataParallel`, on the job's one device."""

    module: nn.Module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
