"""A slot's zygote, seen from outside: the process that has imported torch, and forks sandboxes."""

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
from gradserve_worker.supervisor.link import Link
from gradserve_worker.supervisor.sandbox import Sandbox
from gradserve_worker.supervisor.tail import Tail

MAX_DUMP_BYTES = 256 * 1024


class ZygoteGone(Exception):
    """The zygote has ended, and every sandbox with it."""


class Zygote:
    def __init__(self, device: Device, settings: Settings) -> None:
        self._max_log_bytes = settings.max_log_bytes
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
        self._link = Link(ours)
        self._forks: deque[asyncio.Future[tuple[int, asyncio.Future[int | None]] | None]] = deque()
        self._exits: dict[int, asyncio.Future[int | None]] = {}
        self._listener = asyncio.create_task(self._listen())

    @property
    def alive(self) -> bool:
        return not self._listener.done()

    async def fork(self, *, confined: bool = True) -> Sandbox:
        if not self.alive:
            raise ZygoteGone
        answer = asyncio.get_running_loop().create_future()
        self._forks.append(answer)
        ours, theirs = socket.socketpair()
        (output, their_output), (faults, their_faults) = os.pipe(), os.pipe()
        ends = Link(ours), Tail(output, self._max_log_bytes), Tail(faults, MAX_DUMP_BYTES)
        try:
            await self._link.send(Fork(confined=confined), [theirs.fileno(), their_output, their_faults])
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
        return Sandbox(forked[0], forked[1], self._link, *ends)

    async def close(self) -> None:
        """Losing its socket makes the zygote kill its sandboxes and exit, as it does if the worker is killed."""
        self._listener.cancel()
        await asyncio.wait([self._listener])
        self._link.close()
        try:
            await asyncio.to_thread(self._process.wait, 2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            await asyncio.to_thread(self._process.wait)
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def _listen(self) -> None:
        try:
            with suppress(EOFError):
                while True:
                    match await self._link.receive():
                        case Forked(pid=pid):
                            self._exits[pid] = asyncio.get_running_loop().create_future()
                            if not (answer := self._forks.popleft()).done():
                                answer.set_result((pid, self._exits[pid]))
                        case Exited(pid=pid, status=status):
                            self._exits.pop(pid).set_result(status)
        finally:
            unanswered: list[asyncio.Future[Any]] = [*self._forks, *self._exits.values()]
            for waiting in unanswered:
                if not waiting.done():
                    waiting.set_result(None)
