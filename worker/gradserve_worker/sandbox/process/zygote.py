"""Imports torch once, and forks sandboxes.

It runs no torch operation: OpenMP's threads, autograd's threads and CUDA would each break a later fork.
A nursery is a zygote too: a confined child of the slot's, which has also imported the libraries of one tenant's jobs.
"""

import gc
import importlib
import os
import pkgutil
import select
import shutil
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gradserve_worker.messages import Confinement, Deadline, Exited, Fork, Forked, Ready, frame, receive
from gradserve_worker.removal import remove
from gradserve_worker.sandbox import jobs
from gradserve_worker.sandbox import linux as process
from gradserve_worker.sandbox.confinement import confine, confine_nursery, confining_a_rank, prepare
from gradserve_worker.sandbox.confinement.scratch import remove_or_leave, remove_what_is_left
from gradserve_worker.sandbox.guards import Guards
from gradserve_worker.sandbox.process import importing, rehearsal, threads
from gradserve_worker.sandbox.process.loop import Kit, Runner
from gradserve_worker.sandbox.sharing.gang import Gang
from gradserve_worker.sandbox.torch_internals import make_apply_replaceable

# What is imported only when first needed, which would be once in every sandbox.
IMPORTED_LATE = (
    "torch._dynamo",
    "torch.func",
    "torch.fx.experimental.symbolic_shapes",
    "torch.nn.attention",
    "torch.utils.checkpoint",
    "numpy.random",
    "gradserve_common.wire.calls.call",
)


def preload(device: str) -> Kit:
    make_apply_replaceable()
    for name in IMPORTED_LATE:
        importlib.import_module(name)
    for kind in pkgutil.iter_modules(jobs.__path__):
        importlib.import_module(f"{jobs.__name__}.{kind.name}")
    prepare(device)
    threads.setters()
    kit = Kit(device, Guards(), process.in_a_child(rehearsal.write_script), importing.Ahead())
    _settle()
    gc.enable()
    return kit


def _settle() -> None:
    gc.freeze()  # a collection in a sandbox would touch, and so copy, every page
    process.use_huge_pages()


class Zygote:
    def __init__(self, supervisor: socket.socket, kit: Kit) -> None:
        self._supervisor, self._kit = supervisor, kit
        self._remove = remove_or_leave if kit.ahead.names else remove
        self._nurseries: set[int] = set()
        self._root = Path.cwd()
        self._scratch: dict[int, Path] = {}
        self._deadlines: dict[int, float] = {}
        self._signals = os.pipe2(os.O_NONBLOCK)

    def serve(self) -> NoReturn:
        """Until the supervisor goes, however it goes."""
        signals, wakeup = self._signals
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        events = select.poll()
        for source in (self._supervisor, signals):
            events.register(source, select.POLLIN)
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    for source, _ in events.poll(1000):
                        if source == signals:
                            os.read(signals, 4096)
                            self._reap()
                        else:
                            self._obey()
                    self._enforce_deadlines()
                    for nursery in self._nurseries:
                        remove_what_is_left(self._scratch[nursery])
        except BaseException:
            traceback.print_exc()
        finally:
            for pid in self._scratch:
                _kill(pid)
            for pid, scratch in self._scratch.items():
                os.waitpid(pid, 0)
                self._remove(scratch)
            shutil.rmtree(self._root, ignore_errors=True)
            os._exit(0)

    def _obey(self) -> None:
        match receive(self._supervisor):
            case Fork() as fork, descriptors:
                self._fork(fork, descriptors)
            case Deadline(pid=pid, seconds=seconds), _:
                self._deadlines.pop(pid, None)
                if seconds is not None and pid in self._scratch:
                    self._deadlines[pid] = time.monotonic() + seconds

    def _fork(self, fork: Fork, descriptors: Sequence[int]) -> None:
        scratch = Path(tempfile.mkdtemp(dir=self._root))
        zygote, pid = os.getpid(), os.fork()
        if pid == 0:
            try:
                connection, output, faults, *meeting_place = descriptors
                self._supervisor.close()
                process.leave_zygote(zygote, scratch, connection, output, faults)
                for descriptor in self._signals:  # or a job could swallow the news of another's end
                    os.close(descriptor)
                supervisor = socket.socket(fileno=connection)
                if fork.imports:
                    self._be_nursery(supervisor, scratch, fork.imports)
                else:
                    process.dump_stack_at_any_end(faults)
                    process.heed_own_stop_signals()
                    held, gang = self._confine(fork, scratch, *meeting_place)
                    Runner(supervisor, scratch, held, self._kit, gang).serve()
            except BaseException:
                traceback.print_exc()
            finally:
                process.exit_quietly(1)
        for descriptor in descriptors:
            os.close(descriptor)
        self._scratch[pid] = scratch
        if fork.imports:
            self._nurseries.add(pid)
        self._supervisor.sendall(frame(Forked(pid=pid)))

    def _confine(self, fork: Fork, scratch: Path, meeting_place: int = -1) -> tuple[Confinement, Gang | None]:
        if (rank := fork.rank) is None:
            return confine(scratch, self._kit.device) if fork.confined else Confinement(), None
        path = f"/proc/self/fd/{meeting_place}"
        with confining_a_rank(scratch, self._kit.device, path) as held:
            gang = Gang(rank, path, scratch)
            os.close(meeting_place)
        return held, gang

    def _be_nursery(self, supervisor: socket.socket, scratch: Path, imports: list[str]) -> None:
        """Returns at once if the libraries have left the process unfit to be forked."""
        confine_nursery(scratch, self._kit.device)
        held = process.descriptors()
        ahead = importing.import_ahead(imports)
        if process.descriptors() == held and process.can_fork():  # its children would share an open file
            _settle()
            supervisor.sendall(frame(Ready()))
            Zygote(supervisor, self._kit._replace(ahead=ahead)).serve()

    def _reap(self) -> None:
        while self._scratch and (child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            pid = child.si_pid
            _kill(pid)  # whatever it started, while its id cannot be reused
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            self._deadlines.pop(pid, None)
            self._nurseries.discard(pid)
            if (scratch := self._scratch.pop(pid, None)) is None:  # a library's child
                continue
            self._supervisor.sendall(frame(Exited(pid=pid, status=status)))
            self._remove(scratch)

    def _enforce_deadlines(self) -> None:
        for pid, deadline in self._deadlines.items():
            if time.monotonic() > deadline:
                _kill(pid)


def _kill(pid: int) -> None:
    for send in (os.killpg, os.kill):  # a new sandbox may not lead its group yet
        with suppress(ProcessLookupError):
            send(pid, signal.SIGKILL)
