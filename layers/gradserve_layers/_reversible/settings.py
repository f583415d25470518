"""torch's global settings that decide which operations a module runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch

from gradserve_layers._reversible.copies import without_history
from gradserve_layers._torch_internals import swap_parametrization_cache


class CachedWeights:
    """Under `parametrize.cached()` only the first use of a weight computes it, and saves tensors in doing so."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, Any]] = []

    def mark(self) -> int | None:
        """How far the cache, which only grows, is filled. None if it is off."""
        depth, cache = swap_parametrization_cache()
        if not depth:
            return None
        new = islice(cache.items(), len(self._entries), None)
        self._entries += [(key, None if weight is None else without_history(weight)) for key, weight in new]
        return len(self._entries)

    def matters(self, mark: int | None) -> bool:
        """Whether the cache was on at the mark, or is now."""
        return mark is not None or swap_parametrization_cache()[0] > 0

    @contextmanager
    def replayed(self, mark: int | None) -> Iterator[None]:
        now = swap_parametrization_cache((0, {}) if mark is None else (1, dict(self._entries[:mark])))
        try:
            yield
        finally:
            swap_parametrization_cache(now)


class KernelChoice:
    """The switches that select attention's and cuDNN's kernels, which differ in what they save."""

    def __init__(self) -> None:
        cuda = torch.backends.cuda
        self._switches = (
            cuda.flash_sdp_enabled(),
            cuda.mem_efficient_sdp_enabled(),
            cuda.math_sdp_enabled(),
            cuda.cudnn_sdp_enabled(),
            torch.backends.cudnn.enabled,
        )

    @contextmanager
    def replayed(self) -> Iterator[None]:
        now = KernelChoice()
        if now._switches == self._switches:
            yield
            return
        self._restore()
        try:
            yield
        finally:
            now._restore()

    def _restore(self) -> None:
        cuda = torch.backends.cuda
        flash, efficient, math, cudnn_attention, torch.backends.cudnn.enabled = self._switches
        cuda.enable_flash_sdp(flash)
        cuda.enable_mem_efficient_sdp(efficient)
        cuda.enable_math_sdp(math)
        cuda.enable_cudnn_sdp(cudnn_attention)
