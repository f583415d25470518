"""A slot's zygote, seen from outside: the process that has imported torch, and forks sandboxes. And its nurseries."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import structlog

from gradserve_common.liveness import STOP_SIGNALS
from gradserve_common.settings import Settings
from gradserve_worker.messages import Exited, Fork, Forked, Rank
from gradserve_worker.supervisor.machine.devices import Device
from gradserve_worker.supervisor.machine.environment import zygote_environment
from gradserve_worker.supervisor.sandboxes.handle import Sandbox
from gradserve_worker.supervisor.sandboxes.link import Garbled, Link
from gradserve_worker.supervisor.sandboxes.patience import patience
from gradserve_worker.supervisor.sandboxes.scratch import SlotFolder
from gradserve_worker.supervisor.sandboxes.tail import Tail
from gradserve_worker.supervisor.sandboxes.watchdog import Watchdog

MAX_DUMP_BYTES = 256 * 1024
CLOSE_SECONDS = 5
FORK_SECONDS = 300  # the first includes importing torch, perhaps from a slow network disk
log = structlog.get_logger()


class ZygoteGone(Exception):
    """The zygote has ended, and every sandbox with it."""


class Forker:
    """A zygote or a nursery."""

    def __init__(self, pid: int, link: Link, max_log_bytes: int, imports: tuple[str, ...] = ()) -> None:
        self._pid, self._link, self.max_log_bytes, self._imports = pid, link, max_log_bytes, imports
        self._forks: deque[asyncio.Future[tuple[int, asyncio.Future[int | None]] | None]] = deque()
        self._exits: dict[int, asyncio.Future[int | None]] = {}
        self._listener = asyncio.create_task(self._listen())
        self._watchdog = Watchdog(pid, self._give_up)
        watching = asyncio.create_task(self._watchdog.watch())
        self._listener.add_done_callback(lambda _: watching.cancel())

    @property
    def alive(self) -> bool:
        return not self._listener.done()

    async def fork(
        self,
        *,
        confined: bool = True,
        imports: tuple[str, ...] = (),
        rank: Rank | None = None,
        meeting_place: Sequence[int] = (),
    ) -> Sandbox:
        """With `imports`, the process of a nursery."""
        if not self.alive:
            raise ZygoteGone
        answer = asyncio.get_running_loop().create_future()
        self._forks.append(answer)
        ours, theirs = socket.socketpair()
        (output, their_output), (faults, their_faults) = os.pipe(), os.pipe()
        ends = Link(ours), Tail(output, self.max_log_bytes), Tail(faults, MAX_DUMP_BYTES)
        try:
            order = Fork(confined=confined, imports=list(imports), rank=rank)
            try:
                async with patience(FORK_SECONDS):
                    await self._link.send(order, [theirs.fileno(), their_output, their_faults, *meeting_place])
                    forked = await answer
            except TimeoutError:
                self._give_up()
                raise ZygoteGone from None
            if forked is None:
                raise ZygoteGone
        except BaseException:
            for end in ends:
                end.close()
            raise
        finally:
            theirs.close()
            os.close(their_output)
            os.close(their_faults)
        pid, exited = forked
        sandbox = Sandbox(pid, exited, self._link, *ends)
        sandbox.imports = imports or self._imports
        self._watchdog.add(sandbox)
        return sandbox

    async def close(self) -> None:
        self._listener.cancel()
        await asyncio.wait([self._listener])
        self._link.close()

    def _give_up(self) -> None:
        """Its sandboxes die with it."""
        if self.alive:
            log.warning("killing a zygote that does not answer", pid=self._pid)
            with suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
            self._listener.cancel()

    def _is_its_child(self, pid: int) -> bool:
        return True

    async def _listen(self) -> None:
        try:
            with suppress(EOFError, Garbled):
                while True:
                    match await self._link.receive():
                        case Forked(pid=pid) if self._forks and self._is_its_child(pid):
                            self._exits[pid] = asyncio.get_running_loop().create_future()
                            if not (answer := self._forks.popleft()).done():
                                answer.set_result((pid, self._exits[pid]))
                            else:  # no one wants it any more, and a rank would wait for its peers for ever
                                with suppress(ProcessLookupError):
                                    os.kill(pid, signal.SIGKILL)
                        case Exited(pid=pid, status=status) if pid in self._exits:
                            self._exits.pop(pid).set_result(status)
                        case _:
                            return
        finally:
            unanswered: list[asyncio.Future[Any]] = [*self._forks, *self._exits.values()]
            for waiting in unanswered:
                if not waiting.done():
                    waiting.set_result(None)


class Zygote(Forker):
    def __init__(self, device: Device, settings: Settings) -> None:
        limits = {
            "MAX_ARCHIVE_BYTES": str(settings.max_archive_bytes),
            "MAX_ARCHIVE_FILES": str(settings.max_archive_files),
        }
        self._scratch = SlotFolder()
        ours, theirs = socket.socketpair()
        with theirs, _stop_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gradserve_worker.sandbox", str(theirs.fileno()), device.torch_name],
                env=zygote_environment(device, self._scratch.path) | limits,
                cwd=self._scratch.path,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the worker, which lets the job finish
            )
        super().__init__(self._process.pid, Link(ours), settings.max_log_bytes)

    async def close(self) -> None:
        """Losing its socket makes the zygote kill its sandboxes and exit, as it does if the worker is killed."""
        await super().close()
        self._process.send_signal(signal.SIGCONT)
        try:
            await asyncio.to_thread(self._process.wait, 2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):  # as when a driver or a disk holds it
                await asyncio.to_thread(self._process.wait, CLOSE_SECONDS)
        await asyncio.to_thread(self._scratch.close)


class Nursery(Forker):
    """A job chose what it imported, so it is believed no further than can be checked."""

    def __init__(self, process: Sandbox, max_log_bytes: int) -> None:
        super().__init__(process.pid, process.link, max_log_bytes, process.imports)
        self._process = process
        self._listener.add_done_callback(lambda _: process.retire())  # and its sandboxes die with it

    async def close(self) -> None:
        """It kills its sandboxes and waits for them, so a GPU's memory is free once they count as exited."""
        self._link.stop_sending()
        await asyncio.wait([self._listener], timeout=CLOSE_SECONDS)
        await super().close()

    def _is_its_child(self, pid: int) -> bool:
        """The worker will signal that process."""
        with suppress(OSError):
            return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]) == self._process.pid
        return False


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A process started here inherits that, as do its threads and sandboxes, from their first instruction.

    systemd and Slurm signal every process of a worker. It is for the worker alone to act, once its jobs have finished.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
