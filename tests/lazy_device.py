"""torch's lazy device, which stands in for a GPU."""

from functools import cache

import torch._lazy.ts_backend


@cache
def start_lazy_device():
    """torch refuses to start it twice."""
    torch._lazy.ts_backend.init()
