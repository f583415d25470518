"""Applies each part of confinement that this machine has, and says which it lacks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradserve_worker.messages import Confinement
from gradserve_worker.sandbox.confinement import capabilities, files, libraries, os_calls, system_calls, violations


def prepare(device: str) -> None:
    """In the zygote: the work that is the same for every sandbox. `confine` reports whatever fails here."""
    files.common_rules(_is_gpu(device))
    with suppress(OSError):
        system_calls.program(_is_gpu(device), files.guards_truncation())


def confine(scratch: Path, device: str) -> Confinement:
    """Before the sandbox's first thread starts: each part holds the calling thread, and those that it starts."""
    held = Confinement()
    _hold_files(held, scratch, device, None)
    _hold_system_calls(held, scratch, device, all_threads=False)
    return held


@contextmanager
def confining_a_rank(scratch: Path, device: str, meeting_place: str) -> Iterator[Confinement]:
    """Within it, the process may still connect to its peers. The threads that it starts for that end up held too.

    Landlock cannot reach threads that are running, so it comes first. seccomp can, so it comes last.
    """
    held = Confinement()
    _hold_files(held, scratch, device, meeting_place)
    yield held
    if "landlock" in held.applied:
        files.restrict(scratch, _is_gpu(device))
    _hold_system_calls(held, scratch, device, all_threads=True)


def _hold_files(held: Confinement, scratch: Path, device: str, meeting_place: str | None) -> None:
    if len(os.listdir("/proc/self/task")) > 1:  # noqa: PTH208
        held.missing.append("A library started a thread as the sandbox was forked, and that thread is not confined.")
    try:
        capabilities.drop()
    except OSError as error:
        held.missing.append(f"Capabilities cannot be dropped ({_reason(error)}). Run the worker as an ordinary user.")
    try:
        files.restrict(scratch, _is_gpu(device), meeting_place=meeting_place)
        libraries.import_without_listing()
        held.applied.append("landlock")
    except OSError as error:
        held.missing.append(
            f"Landlock is not available ({_reason(error)}), so a job can read and write whatever the worker can, "
            "the blobs and the worker's environment included. It needs Linux 5.13 or later, with landlock in "
            "/sys/kernel/security/lsm."
        )


def _hold_system_calls(held: Confinement, scratch: Path, device: str, *, all_threads: bool) -> None:
    try:
        system_calls.restrict(_is_gpu(device), files.guards_truncation(), all_threads=all_threads)
        os_calls.adapt(scratch)
        held.applied.append("seccomp")
    except OSError as error:
        held.missing.append(
            f"seccomp is not available ({_reason(error)}), so a job can reach the network, Redis and other "
            "processes. It needs x86-64 or ARM64, and a kernel with CONFIG_SECCOMP_FILTER."
        )
    if held.applied:
        violations.expect(scratch)


def confine_nursery(scratch: Path, device: str) -> None:
    """A nursery runs no job's code, but imports what a job has named. It may do what a sandbox may, and fork one.

    Whatever this machine lacks, its sandboxes lack too, and `confine` has reported.
    """
    with suppress(OSError):
        capabilities.drop()
    with suppress(OSError):
        files.restrict(scratch, _is_gpu(device), forks=True)
        libraries.import_without_listing()
    with suppress(OSError):
        system_calls.restrict_nursery(_is_gpu(device), files.guards_truncation())


def _is_gpu(device: str) -> bool:
    return device.startswith("cuda")


def _reason(error: OSError) -> str:
    return error.strerror or str(error)
