"""One sandbox, seen from outside. Nothing that it says or writes is trusted."""

import asyncio
import ctypes
import os
import signal
from contextlib import suppress
from pathlib import Path

from gradserve_common import cgroups
from gradserve_common.liveness import is_stopped
from gradserve_worker.memory import Memory, measure
from gradserve_worker.messages import Code, Deadline, Ready, StartDevice, Tidy
from gradserve_worker.supervisor.sandboxes.holdings import is_in_memory
from gradserve_worker.supervisor.sandboxes.link import Garbled, Link
from gradserve_worker.supervisor.sandboxes.patience import patience
from gradserve_worker.supervisor.sandboxes.tail import Tail

MAX_CODE_CHARACTERS = 32 * 2**20
LAST_WORDS_SECONDS = 0.5
EXIT_SECONDS = 30  # longer than it takes to find a zygote hung
GROUP_KILL_SECONDS = 0.5
SPARE_HEAP_MIB = 8
SIGNAL_THREAD = getattr(ctypes.CDLL(None), "tgkill", None)  # glibc has it from 2.30


class Sandbox:
    def __init__(
        self, pid: int, exited: asyncio.Future[int | None], zygote: Link, link: Link, output: Tail, faults: Tail
    ) -> None:
        """`exited` gets the exit status, or None if the zygote went first."""
        self.pid, self.exited, self.link, self.output, self.faults = pid, exited, link, output, faults
        self._zygote = zygote
        self._deadline: float | None = None
        self.code: dict[str, Code] = {}
        self.has_own_code = False  # of a job's, so it is to run no other
        self.imports: tuple[str, ...] = ()  # what its nursery had imported
        self._code_characters = 0
        self._idle: Memory | None = None
        self._status = self._peak_reset = -1
        self._peak_mib = self._no_jobs_mib = 0.0
        self._earlier_memory_kills = cgroups.memory_kills()
        self.scratch, self.is_scratch_in_memory = "", False
        self.shared_mib = 0.0  # the part of the last `used_mib` that lies in in-memory files and shared mappings
        self.holds_heap = False
        self.paused_s = 0.0  # of its job's time, in which it or the worker was kept from running
        self.was_hung = False
        self._is_held_still = False
        self.is_paused = False  # by us, between the two jobs of a remote call
        self.has_kept_call = False  # for the job that it now has

    async def ready(self, within: float) -> bool:
        """Whether it came clean in time. If so, its output and its peak start again from nothing."""
        try:
            async with patience(within):
                if not isinstance(await self.link.receive(), Ready):
                    return False
            if self._status < 0:
                self._status = os.open(f"/proc/{self.pid}/status", os.O_RDONLY)
                self._find_scratch()
                with suppress(OSError):  # without it, a peak may be an earlier job's
                    self._peak_reset = os.open(f"/proc/{self.pid}/clear_refs", os.O_WRONLY)
            now = measure(self._status)
            if self._peak_reset >= 0:
                os.write(self._peak_reset, b"5")
        except (EOFError, Garbled, OSError):
            return False
        if now is None:
            return False
        self._idle = self._idle or now
        await self.set_deadline(None)
        self.holds_heap = now.owned - self._idle.owned > SPARE_HEAP_MIB
        self._no_jobs_mib = now.resident  # such as the libraries' pages that earlier jobs touched
        self._peak_mib = 0.0
        self.output.clear()
        self.faults.clear()
        return not self.exited.done()

    async def start_device(self, *, blocking: bool, ahead: bool) -> None:
        """The memory that this takes is no job's: it counts as idle once the sandbox is `ready` again."""
        self._idle = None
        await self.link.send(StartDevice(blocking=blocking, ahead=ahead))

    async def tidy(self) -> None:
        """What it cannot give back, such as the libraries that it has imported, counts as idle from then on."""
        self._idle = None
        await self.link.send(Tidy())

    async def set_deadline(self, seconds: float | None) -> None:
        if seconds != self._deadline and not self.exited.done():
            self._deadline = seconds
            await self._zygote.send(Deadline(pid=self.pid, seconds=seconds))

    def remember(self, code: Code) -> None:
        self._code_characters += len(code.path) + len(code.name) + len(code.text) + 1000
        if self._code_characters <= MAX_CODE_CHARACTERS:
            self.code[code.path] = code

    def used_mib(self) -> float:
        """The memory that it holds beyond what a new sandbox does."""
        now = measure(self._status)
        if now is None or self._idle is None:
            return 0.0
        self._peak_mib = max(self._peak_mib, now.peak - self._no_jobs_mib)
        self.shared_mib = now.shared - self._idle.shared
        return now.owned - self._idle.owned

    def peak_mib(self) -> float:
        self.used_mib()
        return round(self._peak_mib, 1)

    def was_killed_for_memory(self) -> bool:
        """The kernel tells no one whom it has killed, but counts them."""
        was_killed = self.exited.done() and self.exited.result() == -signal.SIGKILL
        return was_killed and cgroups.memory_kills() > self._earlier_memory_kills

    async def stop(self) -> None:
        """Have it dump its stack, and die."""
        if self._is_held_still and SIGNAL_THREAD and not self.exited.done():
            # Or whichever thread woke first would take the signal, while the main one went on from its line.
            SIGNAL_THREAD(self.pid, self.pid, signal.SIGUSR1)
        else:
            self._signal(signal.SIGUSR1)
        self._signal(signal.SIGCONT)
        await self.last_words()

    async def last_words(self) -> None:
        await asyncio.wait([self.exited], timeout=LAST_WORDS_SECONDS)
        if not self.exited.done():
            self._signal(signal.SIGKILL)
            with suppress(TimeoutError):
                async with patience(EXIT_SECONDS):
                    await asyncio.wait([self.exited])
        elif self.exited.result() == -signal.SIGKILL:
            # If all the worker's processes are being killed, we must not live to blame the job.
            await asyncio.sleep(GROUP_KILL_SECONDS)

    def hold_still(self) -> None:
        """For a moment, until `stop` or `wake`."""
        self._is_held_still = True
        self._signal(signal.SIGSTOP)

    def wake(self) -> None:
        self._is_held_still = False
        self._signal(signal.SIGCONT)

    def pause(self) -> None:
        self.is_paused = True
        self._signal(signal.SIGSTOP)

    def go_on(self) -> None:
        self.is_paused, self.has_kept_call = False, True
        self._signal(signal.SIGCONT)

    def is_held_up(self) -> bool:
        """If it does not run, whether that is by no choice of its job's, which is free to sleep."""
        return self.link.is_unread() or is_stopped(self.pid)

    def kill_as_hung(self) -> None:
        self.was_hung = True
        self._signal(signal.SIGKILL)

    def retire(self) -> None:
        self._signal(signal.SIGKILL)
        for end in (self.link, self.output, self.faults):
            end.close()
        for descriptor in (self._status, self._peak_reset):
            if descriptor >= 0:
                os.close(descriptor)
        self._status = self._peak_reset = -1

    def _find_scratch(self) -> None:
        """Its working folder, before any job could leave that."""
        with suppress(OSError):
            self.scratch = str(Path(f"/proc/{self.pid}/cwd").readlink())
            self.is_scratch_in_memory = is_in_memory(self.scratch)

    def _signal(self, number: int) -> None:
        if not self.exited.done():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
