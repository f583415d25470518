"""Work that a sandbox does before any job: to copy the pages that a job will touch, and to show that a device works."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.files import File
from gradserve_common.wire import tensors
from gradserve_common.wire.modules import pack
from gradserve_worker.messages import Code, Vectors
from gradserve_worker.sandbox.job import Host, Outcome
from gradserve_worker.sandbox.process.torch_trials import changed_internals


class Script(NamedTuple):
    """A tiny job."""

    request: str
    blobs: dict[str | None, bytes]


def write_script() -> Script:
    blobs: dict[str | None, bytes] = {}

    def add(content: bytes) -> dict[str, str]:
        digest = "sha256:" + hashlib.sha256(content).hexdigest()
        blobs[digest] = content
        return {"blob": digest}

    def add_tensors(tree: object) -> dict[str, str]:
        return add(b"".join(map(bytes, tensors.encode(tree))))

    packed = pack(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), {})
    request = {
        "kind": "grad",
        "loss": "cross_entropy",
        "data": [add_tensors((torch.randn(4, 4), torch.tensor([0, 1, 1, 0])))],
        "model": {
            "format": "module",
            "version": packed.version,
            "structure": add(packed.structure),
            "source": add(packed.source),
            "checkpoint": add_tensors(packed.tensors),
        },
    }
    return Script(json.dumps(request), blobs)


class _MemoryHost:
    def __init__(self, blobs: dict[str | None, bytes], scratch: Path) -> None:
        self._blobs, self.scratch = blobs, scratch
        self.code: dict[str, Code] = {}
        self.warnings: dict[str, str] = {}

    def open(self, file: File) -> BinaryIO:
        # Not memfd_create, which conda's Pythons lack.
        stream = tempfile.TemporaryFile(dir=self.scratch)  # noqa: SIM115
        stream.write(self._blobs[file.blob])
        stream.seek(0)
        return stream

    def open_result(self, job_id: str) -> tuple[BinaryIO, str]:
        raise LookupError("a rehearsal names no result")

    def open_state(self, *, of_parent: bool) -> None:
        """It starts from nothing."""

    def open_draft(self, *, must: bool) -> None:
        """It saves nothing."""

    def close_draft(self, *, is_whole: bool, is_last: bool) -> None:
        """It has no draft."""

    def progress(self, done: int, total: int, unit: str) -> None:
        """No one is watching."""

    def declare_vectors(self, vectors: Vectors) -> None:
        """It runs no estimator."""

    def declare_code(self, filename: str, text: str) -> None:
        """None of it is a user's."""


@contextmanager
def stage(script: Script, scratch: Path) -> Iterator[tuple[str, Host, BinaryIO]]:
    """The job's request, its host, and a file for its result."""
    with tempfile.TemporaryFile("wb", dir=scratch) as result:
        yield script.request, _MemoryHost(script.blobs, scratch), result


def probe(device: torch.device) -> Outcome:
    if changed := changed_internals():
        message = f"torch has changed private names that gradserve relies on, behind {', '.join(changed)}."
        raise JobFailure("device_error", message, "Install a torch that gradserve is tested on.")
    convolve(device)
    return Outcome()


def convolve(device: torch.device) -> None:
    try:
        layer = nn.Conv2d(2, 2, 3).to(device)
        layer(torch.ones(1, 2, 5, 5, device=device)).sum().backward()
        assert layer.weight.grad is not None
        total = layer.weight.grad.sum().item()
    except Exception as error:
        raise JobFailure("device_error", f"{error}.", "Check the driver, and that torch was built for it.") from error
    # Each of the 36 weights meets a one at each of the 9 outputs.
    if total != 36 * 9:
        raise JobFailure("device_error", f"a trial convolution gave {total}, not 324.", "Check the device.")
