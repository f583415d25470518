"""A slot's zygote, seen from outside: the process that has imported torch, and forks sandboxes. And its nurseries."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradserve_common.settings import Settings
from gradserve_worker.messages import Exited, Fork, Forked
from gradserve_worker.supervisor.devices import Device
from gradserve_worker.supervisor.environment import zygote_environment
from gradserve_worker.supervisor.link import Garbled, Link
from gradserve_worker.supervisor.sandbox import Sandbox
from gradserve_worker.supervisor.tail import Tail

MAX_DUMP_BYTES = 256 * 1024
CLOSE_SECONDS = 5


class ZygoteGone(Exception):
    """The zygote has ended, and every sandbox with it."""


class Forker:
    """A zygote or a nursery."""

    def __init__(self, link: Link, max_log_bytes: int, imports: tuple[str, ...] = ()) -> None:
        self._link, self.max_log_bytes, self._imports = link, max_log_bytes, imports
        self._forks: deque[asyncio.Future[tuple[int, asyncio.Future[int | None]] | None]] = deque()
        self._exits: dict[int, asyncio.Future[int | None]] = {}
        self._listener = asyncio.create_task(self._listen())

    @property
    def alive(self) -> bool:
        return not self._listener.done()

    async def fork(self, *, confined: bool = True, imports: tuple[str, ...] = ()) -> Sandbox:
        """With `imports`, the process of a nursery."""
        if not self.alive:
            raise ZygoteGone
        answer = asyncio.get_running_loop().create_future()
        self._forks.append(answer)
        ours, theirs = socket.socketpair()
        (output, their_output), (faults, their_faults) = os.pipe(), os.pipe()
        ends = Link(ours), Tail(output, self.max_log_bytes), Tail(faults, MAX_DUMP_BYTES)
        try:
            order = Fork(confined=confined, imports=list(imports))
            await self._link.send(order, [theirs.fileno(), their_output, their_faults])
            forked = await answer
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
        sandbox = Sandbox(forked[0], forked[1], self._link, *ends)
        sandbox.imports = imports or self._imports
        return sandbox

    async def close(self) -> None:
        self._listener.cancel()
        await asyncio.wait([self._listener])
        self._link.close()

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
        self._scratch = Path(tempfile.mkdtemp(prefix="gradserve-slot-"))
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gradserve_worker.sandbox", str(theirs.fileno()), device.torch_name],
                env=zygote_environment(device, self._scratch) | limits,
                cwd=self._scratch,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the worker, which lets the job finish
            )
        super().__init__(Link(ours), settings.max_log_bytes)

    async def close(self) -> None:
        """Losing its socket makes the zygote kill its sandboxes and exit, as it does if the worker is killed."""
        await super().close()
        try:
            await asyncio.to_thread(self._process.wait, 2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            await asyncio.to_thread(self._process.wait)
        shutil.rmtree(self._scratch, ignore_errors=True)


class Nursery(Forker):
    """A job chose what it imported, so it is believed no further than can be checked."""

    def __init__(self, process: Sandbox, max_log_bytes: int) -> None:
        super().__init__(process.link, max_log_bytes, process.imports)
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
