"""Holds one run of a job, with its files, to its limits on memory and scratch."""

import asyncio
import math
import time
from contextlib import suppress

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.memory import FILES_HINT, out_of_memory
from gradserve_worker.supervisor.machine.allowance import Allowance
from gradserve_worker.supervisor.sandboxes.handle import Sandbox
from gradserve_worker.supervisor.sandboxes.holdings import Holdings, survey

# A survey costs a millisecond or more, so one is made only as often as the room could be filled.
WRITE_MIB_PER_SECOND, LEAST_SECONDS, MOST_SECONDS = 3000, 0.01, 1.0
REST_PER_SECOND_OF_SURVEY = 10
HURRIED_SECONDS, EXPLAINING_SECONDS = 0.05, 0.5
NOTABLE_MIB = 1


class FileWatch:
    def __init__(self, sandbox: Sandbox, allowed: Allowance) -> None:
        self._sandbox, self._allowed = sandbox, allowed
        self._held = Holdings()
        self._is_at_fault = False  # its files have been seen past a limit, which deleting them does not undo
        self._reached_mib, self._spare_mib = 0.0, float(allowed.memory_mib)

    @property
    def room_mib(self) -> float:
        """Under the nearer limit, as last seen."""
        return min(self._spare_mib, self._allowed.scratch_mib - self._held.scratch_mib)

    async def keep_up(self) -> None:
        """Until cancelled."""
        took = 0.0
        while True:
            until_full = min(self.room_mib / WRITE_MIB_PER_SECOND, MOST_SECONDS)
            await asyncio.sleep(max(until_full, LEAST_SECONDS, REST_PER_SECOND_OF_SURVEY * took))
            started = time.thread_time()
            await self._survey()
            took = time.thread_time() - started

    async def must_stop(self) -> bool:
        if not (self._is_at_fault or self._is_past_memory()):
            return False
        with suppress(TimeoutError):  # it may have freed the files that were last seen, or have made others
            async with asyncio.timeout(HURRIED_SECONDS):
                await self._survey()
        if not (self._is_at_fault or self._is_past_memory()):
            return False
        if self._held.largest_mib >= NOTABLE_MIB:
            await self._let_it_explain_a_refused_write()
        return True

    async def _let_it_explain_a_refused_write(self) -> None:
        """Once the kernel has refused it one, it has left that line, which only it can then give.

        A file may reach the kernel's limit a millisecond after a survey, so the job is held still for this one.
        """
        sandbox, largest_mib = self._sandbox, self._held.largest_mib
        sandbox.hold_still()
        with suppress(TimeoutError):
            async with asyncio.timeout(HURRIED_SECONDS):
                held = await survey(sandbox.pid, sandbox.scratch, enough_mib=math.inf)
                largest_mib = max(largest_mib, held.largest_mib)
        if 0 <= largest_mib - max(self._allowed.memory_mib, self._allowed.own_scratch_mib or 0) < 1:
            sandbox.wake()
            await asyncio.sleep(EXPLAINING_SECONDS)

    async def has_ended_past_a_limit(self) -> bool:
        """For a job that wrote and answered between two surveys."""
        self._sandbox.used_mib()
        await self._survey(with_mappings=self._sandbox.shared_mib >= NOTABLE_MIB)
        return self._is_at_fault

    def failure(self, place: str) -> JobFailure:
        """Of a job that is past either limit."""
        limit_mib, held = self._allowed.memory_mib, self._held
        if self._is_past_scratch:
            return JobFailure(
                "out_of_memory",
                f"The job ran out of scratch space{place}: its limit is {self._allowed.scratch_mib:,} MiB, and its "
                f"scratch files and unpacked archives had reached {held.scratch_mib:,.0f} MiB.",
                "Write less, delete and close files sooner, or raise limits.scratch_mib up to the worker's own limit "
                "(GRADSERVE_SCRATCH_MIB).",
                memory="scratch",
                limit_mib=self._allowed.scratch_mib,
                peak_mib=round(held.scratch_mib, 1),
                unsplittable="its files do not fit",
            )
        peak_mib, files_mib = self._sandbox.peak_mib(), sum(self._charged())
        if files_mib < NOTABLE_MIB:
            return out_of_memory(place, limit_mib, peak_mib)
        parts = {
            "scratch files and unpacked archives": files_mib - held.in_memory_mib,
            "in-memory files and shared mappings": held.in_memory_mib,
        }
        named = " and ".join(f"{mib:,.0f} MiB were {what}" for what, mib in parts.items() if mib >= NOTABLE_MIB / 2)
        failure = out_of_memory(place, limit_mib, max(peak_mib, files_mib, self._reached_mib))
        failure.message += f" Of that, {named}."
        failure.details["files_mib"] = round(files_mib, 1)
        if files_mib > limit_mib / 2:
            failure.hint, failure.details["unsplittable"] = FILES_HINT, "its files take most of its memory"
            if self._is_scratch_in_memory:
                failure.hint += " That needs a worker whose TMPDIR is on disk, and this one's is in memory."
        return failure

    @property
    def _is_past_scratch(self) -> bool:
        return self._held.scratch_mib > self._allowed.scratch_mib

    def _is_past_memory(self) -> bool:
        """With the files as they were last seen."""
        used_mib = self._sandbox.used_mib()
        in_memory_mib, on_disk_mib = self._charged()
        # The pages that it has touched through a mapping are already part of what it uses.
        used_mib += on_disk_mib + max(0, in_memory_mib - self._sandbox.shared_mib)
        self._reached_mib = max(self._reached_mib, used_mib)
        self._spare_mib = self._allowed.memory_mib - used_mib
        return self._spare_mib < 0

    @property
    def _is_scratch_in_memory(self) -> bool:
        return self._held.scratch_mib > 0 and self._sandbox.is_scratch_in_memory

    def _charged(self) -> tuple[float, float]:
        """The MiB in memory, and those on disk, that count against the memory limit."""
        if self._is_scratch_in_memory:
            return self._held.in_memory_mib + self._held.scratch_mib, 0.0
        return self._held.in_memory_mib, 0.0 if self._allowed.own_scratch_mib else self._held.scratch_mib

    async def _survey(self, *, with_mappings: bool = True) -> None:
        sandbox, enough_mib = self._sandbox, self._allowed.memory_mib + self._allowed.scratch_mib
        if self._is_at_fault or sandbox.exited.done() or not sandbox.scratch:
            return
        held = await survey(sandbox.pid, sandbox.scratch, enough_mib=enough_mib, with_mappings=with_mappings)
        if not self._is_at_fault:  # by another survey meanwhile
            self._held = held
            has_files = sum(self._charged()) >= NOTABLE_MIB
            self._is_at_fault = self._is_past_scratch or (has_files and self._is_past_memory())
