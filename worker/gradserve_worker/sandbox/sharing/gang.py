"""The sandboxes of a job with several devices, joined by gloo. Tensors on a GPU pass through the host's memory."""

import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.messages import Rank
from gradserve_worker.sandbox.linux import descriptors
from gradserve_worker.sandbox.sharing.values import frozen, mapped, pieces_of, thawed

T = TypeVar("T")
NO_TIMEOUT = timedelta(days=365)  # the supervisor alone judges whether a rank has hung
VERDICT_SECONDS = 10  # in which it ends a rank that has lost its peer


class Gang:
    """It is not torch's default group, so a model sees no process group, as on one device."""

    def __init__(self, rank: Rank, meeting_place: str, scratch: Path) -> None:
        """Returns once all have met at that file. Nothing listens afterwards, so no one else can join."""
        self.rank, self._scratch, self.has_batches = rank, scratch, True
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self._store = dist.FileStore(meeting_place, -1)  # type: ignore[attr-defined]
        self._group = cast(Any, dist.ProcessGroupGloo(self._store, rank.number, rank.count, NO_TIMEOUT))
        del os.environ["GLOO_SOCKET_IFNAME"]
        self._group.allreduce([torch.zeros(1, device="cpu")]).wait()
        _stop_listening()

    @property
    def is_leader(self) -> bool:
        return self.rank.number == 0

    def broadcast(self, tensor: Tensor, /) -> None:
        with _on_host(tensor, is_changed=not self.is_leader) as staged:
            _wait(lambda: self._group.broadcast(staged, 0))

    def add_up(self, tensor: Tensor, /) -> None:
        with _on_host(tensor, is_changed=self.is_leader) as staged:
            _wait(lambda: self._group.reduce(staged, 0))

    def agreed(self, compute: Callable[[], T], /) -> T:
        if not self.is_leader:
            received: T = self._receive(self.broadcast)
            return received
        value = compute()
        self._send(value, self.broadcast)
        return value

    def send_to_leader(self, value: object) -> None:
        self._send(value, lambda tensor: _wait(lambda: self._group.send([tensor], 0, 0)))

    def receive_from(self, number: int) -> Any:
        return self._receive(lambda tensor: _wait(lambda: self._group.recv([tensor], number, 0)))

    def _send(self, value: object, move: Callable[[Tensor], None]) -> None:
        for piece in pieces_of({"value": frozen(value)}):
            move(torch.tensor([len(piece)], device="cpu"))
            move(torch.frombuffer(bytearray(piece), dtype=torch.uint8))
        move(torch.tensor([0], device="cpu"))

    def _receive(self, move: Callable[[Tensor], None]) -> Any:
        """Into a file, since it may be larger than memory."""
        length = torch.tensor([0], device="cpu")
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            move(length)
            while length:
                piece = bytearray(int(length))
                move(torch.frombuffer(piece, dtype=torch.uint8))
                file.write(piece)
                move(length)
            file.flush()
            return thawed(mapped(file)["value"])


@contextmanager
def _on_host(tensor: Tensor, *, is_changed: bool) -> Iterator[Tensor]:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    staged = real.cpu().contiguous()
    yield staged
    if is_changed and staged is not real:
        real.copy_(staged)


def _wait(start: Callable[[], Any]) -> None:
    try:
        start().wait()
    except RuntimeError as error:
        time.sleep(VERDICT_SECONDS)  # the job's error is the peer's own, and not that its connection was reset
        hint = "Its code must not close or write to descriptors that it did not open."
        raise JobFailure("crashed", "The job's processes lost their connection to each other.", hint) from error


def _stop_listening() -> None:
    """gloo has no call for it. The descriptor's number stays taken, since gloo believes that it is its own."""
    for number in map(int, descriptors()):
        with suppress(OSError), socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as copy:
            if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                with Path(os.devnull).open("rb") as nothing:
                    os.dup2(nothing.fileno(), number, inheritable=False)
