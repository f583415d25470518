"""Makes an allocation past a job's limit fail at its line. The supervisor's polling catches what this cannot."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gradserve_worker.memory import Memory, measure
from gradserve_worker.messages import Run

MIB = 2**20
# RLIMIT_DATA counts address space that is reserved and never touched, such as each thread's stack.
UNTOUCHED_MIB, UNTOUCHED_MIB_PER_THREAD = 64, 24
GROWTH_MIB = 32


class MemoryLimit:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self._idle = self._measure()
        self._untouched = UNTOUCHED_MIB + UNTOUCHED_MIB_PER_THREAD * torch.get_num_threads()
        self.host_mib = 0
        self.device_mib: int | None = None

    @contextmanager
    def applied(self, run: Run) -> Iterator[None]:
        self.host_mib, self.device_mib = run.memory_mib, run.device_memory_mib
        before = _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if self._device.type == "cuda":  # whose driver reserves far more address space than it uses
            total = torch.cuda.get_device_properties(self._device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, (run.device_memory_mib or total) * MIB / total))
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

    def has_grown(self) -> bool:
        return self._measure().owned - self._idle.owned > GROWTH_MIB

    def _measure(self) -> Memory:
        memory = measure(self._status)
        assert memory is not None
        return memory
