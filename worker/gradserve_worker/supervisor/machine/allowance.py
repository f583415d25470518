"""What a job may use: what it asked for, up to what its slot has."""

from collections.abc import Sequence
from typing import NamedTuple

from gradserve_common.protocol.fields import Limits
from gradserve_common.protocol.kind import Kind
from gradserve_common.settings import Settings
from gradserve_worker.supervisor.machine.devices import Device

SHARE_FOR_SPILLING = 0.7


class Allowance(NamedTuple):
    memory_mib: int
    device_memory_mib: int | None
    run_s: float
    scratch_mib: int
    has_own_scratch_limit: bool  # or else its files on disk count as memory too

    @property
    def own_scratch_mib(self) -> int | None:
        return self.scratch_mib if self.has_own_scratch_limit else None

    def spill_mib(self, *, is_scratch_in_memory: bool) -> int:
        """For vectors that do not fit the device. Files in memory make room only on a GPU."""
        if not is_scratch_in_memory:
            return int(SHARE_FOR_SPILLING * self.scratch_mib) if self.has_own_scratch_limit else 0
        return int(SHARE_FOR_SPILLING * min(self.memory_mib, self.scratch_mib)) if self.device_memory_mib else 0


def allowance(asked: Limits, kind: Kind, devices: Sequence[Device], settings: Settings) -> tuple[Allowance, list[str]]:
    """With a warning for each limit that was lowered. Each of several devices has what the smallest does."""
    device = min(devices, key=lambda device: device.device_memory_mib or 0)
    allowed = Allowance(
        device.memory_mib,
        device.device_memory_mib,
        settings.max_run_seconds,
        device.scratch_mib,
        has_own_scratch_limit=asked.scratch_mib is not None or kind.uses_shelf or len(devices) > 1,
    )
    warnings = []
    for name, wanted in asked:
        most = getattr(allowed, name)
        if wanted is None or most is None:
            continue
        if wanted > most:
            warnings.append(
                f"limits.{name} is {wanted:.12g}, above this worker's own limit of {most:.12g}, which applies."
            )
        else:
            allowed = allowed._replace(**{name: wanted})
    return allowed, warnings
