"""Applies each part of confinement that this machine has, and says which it lacks."""

import os
from contextlib import suppress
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
    if len(os.listdir("/proc/self/task")) > 1:  # noqa: PTH208
        held.missing.append("A library started a thread as the sandbox was forked, and that thread is not confined.")
    try:
        capabilities.drop()
    except OSError as error:
        held.missing.append(f"Capabilities cannot be dropped ({_reason(error)}). Run the worker as an ordinary user.")
    try:
        files.restrict(scratch, _is_gpu(device))
        libraries.import_without_listing()
        held.applied.append("landlock")
    except OSError as error:
        held.missing.append(
            f"Landlock is not available ({_reason(error)}), so a job can read and write whatever the worker can, "
            "the blobs and the worker's environment included. It needs Linux 5.13 or later, with landlock in "
            "/sys/kernel/security/lsm."
        )
    try:
        system_calls.restrict(_is_gpu(device), files.guards_truncation())
        os_calls.adapt(scratch)
        held.applied.append("seccomp")
    except OSError as error:
        held.missing.append(
            f"seccomp is not available ({_reason(error)}), so a job can reach the network, Redis and other "
            "processes. It needs x86-64 or ARM64, and a kernel with CONFIG_SECCOMP_FILTER."
        )
    if held.applied:
        violations.expect(scratch)
    return held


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
