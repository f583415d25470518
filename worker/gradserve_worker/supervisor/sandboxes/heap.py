"""When a warm sandbox may keep the heap of its last jobs, which a like job would only fault in again."""

import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

VARYING = re.compile(r'sha256:[0-9a-f]{64}|"(?:seed|first_batch)":\d+')
# These say what the model does, and two of one size can differ by any amount of memory.
DESCRIPTIONS = re.compile(r'"(?:structure|config)":\{[^{}]*?(sha256:[0-9a-f]{64})')


class Outline(NamedTuple):
    """Jobs with the same outline need the same memory."""

    limits: Hashable
    request: str
    descriptions: tuple[str, ...]


def outline_of(request: str, blob_sizes: Mapping[str, int], limits: Hashable) -> Outline:
    return Outline(limits, by_sizes(request, blob_sizes), tuple(DESCRIPTIONS.findall(request)))


def by_sizes(request: str, blob_sizes: Mapping[str, int]) -> str:
    """With no seed, and with only the sizes of its files."""
    return VARYING.sub(lambda found: str(blob_sizes.get(found[0])), request)


class Heap:
    """It is kept for two outlines with the same limits, since training alternates a forward and a backward job."""

    def __init__(self) -> None:
        self._peaks: dict[Outline, float] = {}  # of each one's first job, which started with no heap

    def serves(self, outline: Outline) -> bool:
        return outline in self._peaks

    def own_peak(self, outline: Outline, measured_mib: float, *, is_typical: bool) -> float:
        """Note a job's end. The smaller of two jobs must not be charged with the heap of the larger."""
        if not is_typical:  # it failed, or imported what the next will not
            self._peaks = {}
            return measured_mib
        if outline not in self._peaks:
            kept = [(other, peak) for other, peak in self._peaks.items() if other.limits == outline.limits][-1:]
            self._peaks = dict([*kept, (outline, measured_mib)])
        first = self._peaks[outline]
        return min(first, measured_mib) if first < max(self._peaks.values()) else measured_mib
