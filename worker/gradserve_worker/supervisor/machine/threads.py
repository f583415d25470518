"""Starts each job with the threads that the last one found room for, so that a short job need not find out again."""

from gradserve_worker.cores import NEARLY, IdleCores, unwanted_cores
from gradserve_worker.supervisor.machine.devices import Device


class StartingThreads:
    def __init__(self, device: Device) -> None:
        self._adapts, self._most, self._count = device.adapts_threads, device.threads, device.threads
        self._idle: IdleCores | None = None  # while the count is below the most

    def for_next_job(self) -> int | None:
        """None if the slot's number is fixed."""
        if self._idle is not None:
            freed = int((self._idle.since_last_asked() or 0) + NEARLY)
            self.note(max(self._count + max(0, freed), unwanted_cores()))
        return self._count if self._adapts else None

    def note(self, count: int | None) -> None:
        if count is not None:
            self._count = min(count, self._most)
            self._idle = (self._idle or IdleCores()) if self._count < self._most else None
