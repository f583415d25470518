"""Makes a write that takes one file past a job's limits fail at its line. The supervisor adds the files up."""

import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.memory import FILES_HINT, MIB
from gradserve_worker.messages import Run

_refused_writes: list[int] = []


def note_refused_writes() -> None:
    """Libraries report such a write in words of their own, but the kernel also sends a signal."""
    signal.signal(signal.SIGXFSZ, lambda number, _: _refused_writes.append(number))


@contextmanager
def limited_files(run: Run | None) -> Iterator[None]:
    if run is None:
        yield
        return
    most_mib = max(run.memory_mib, run.scratch_mib or 0)  # the kernel has one limit, for files on disk and in memory
    before = _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    _refused_writes.clear()
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_mib * MIB if hard < 0 else min(most_mib * MIB, hard), hard))
    try:
        yield
    except Exception as error:
        if _refused_writes:
            raise _too_large(run, most_mib) from error
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def _too_large(run: Run, most_mib: int) -> JobFailure:
    limits = f"Such files count against its memory limit of {run.memory_mib:,} MiB"
    hint = FILES_HINT
    if run.scratch_mib:
        limits = f"Its limits are {run.scratch_mib:,} MiB of scratch space and {run.memory_mib:,} MiB of memory"
        hint = "Write less, or raise limits.scratch_mib for a file on disk, and limits.memory_mib for one in memory."
    return JobFailure(
        "out_of_memory",
        f"One of the job's scratch files, in-memory files or unpacked archives grew past {most_mib:,} MiB. {limits}.",
        hint,
        memory="scratch" if run.scratch_mib else "host",
        limit_mib=run.scratch_mib or run.memory_mib,
        peak_mib=most_mib,
        files_mib=most_mib,
        unsplittable="its files do not fit",
    )
