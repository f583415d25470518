"""Makes an allocation past a job's limit fail at its line. The supervisor's polling catches what this cannot."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gradserve_worker.memory import MIB, Memory, measure
from gradserve_worker.messages import Run

# RLIMIT_DATA counts address space that is reserved and never touched, such as each thread's stack.
UNTOUCHED_MIB, UNTOUCHED_MIB_PER_THREAD = 64, 24
GROWTH_MIB = 32


class MemoryLimit:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self.note_idle()
        self._untouched = UNTOUCHED_MIB + UNTOUCHED_MIB_PER_THREAD * torch.get_num_threads()
        self.host_mib = 0
        self.device_mib: int | None = None

    def note_idle(self) -> None:
        """What the process holds now is no job's. On a GPU that includes cuBLAS's workspaces."""
        self._idle = self._measure()
        self.release_device_cache()
        self._idle_device_bytes = self._device_bytes()

    def release_device_cache(self) -> None:
        if self._uses_cuda:
            torch.cuda.empty_cache()

    @contextmanager
    def applied(self, run: Run) -> Iterator[None]:
        self.host_mib, self.device_mib = run.memory_mib, run.device_memory_mib
        before = _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if self._device.type == "cuda":  # whose driver reserves far more address space than it uses
            total = torch.cuda.get_device_properties(self._device).total_memory
            limit = self._idle_device_bytes + (run.device_memory_mib or total) * MIB
            if self._device_bytes() > limit:  # torch hands out what it has cached without a look at the limit
                self.release_device_cache()
            torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))
            torch.cuda.reset_peak_memory_stats()
        else:
            limit = int(self._idle.reserved + self._untouched + run.memory_mib) * MIB
            resource.setrlimit(resource.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)

    def peak_mib(self) -> float:
        return max(0.0, self._measure().peak - self._idle.resident)

    def device_peak_mib(self) -> float:
        return (torch.cuda.max_memory_reserved() - self._idle_device_bytes) / MIB if self._uses_cuda else 0.0

    def has_grown(self) -> bool:
        on_device_mib = (self._device_bytes() - self._idle_device_bytes) / MIB
        return max(self._measure().owned - self._idle.owned, on_device_mib) > GROWTH_MIB

    @property
    def _uses_cuda(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_initialized()

    def _device_bytes(self) -> int:
        return torch.cuda.memory_reserved() if self._uses_cuda else 0

    def _measure(self) -> Memory:
        memory = measure(self._status)
        assert memory is not None
        return memory
