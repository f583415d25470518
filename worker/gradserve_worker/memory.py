"""A process's memory, as Linux reports it, and the error for having too little."""

import os
import re
from typing import NamedTuple

from gradserve_common.protocol.errors import ErrorInfo, JobFailure
from gradserve_worker.messages import Vectors

MIB = 2**20
NOTABLE_SHARE = 0.25  # of a limit
FIELDS = re.compile(rb"^(VmHWM|VmRSS|RssAnon|RssShmem|VmData):\s*(\d+)", re.MULTILINE)
FILES_HINT = (
    "Write less, delete and close files sooner, or raise limits.memory_mib. With limits.scratch_mib, files on disk "
    "have a bound of their own, and do not count as memory."
)
KEPT_GRAPHS_HINT = (
    "If your code keeps results of autograd.grad(create_graph=True), each keeps its whole graph: detach them, or use "
    "kind hvp, whose memory stays flat over any number of batches."
)


class Memory(NamedTuple):
    """All in MiB."""

    peak: float
    resident: float
    owned: float  # resident, less the mapped files that the kernel can drop
    reserved: float  # what RLIMIT_DATA counts
    shared: float  # the part of `owned` that lies in in-memory files and shared mappings


def measure(status: int) -> Memory | None:
    """Read a descriptor of `/proc/PID/status`. None if the process has ended."""
    try:
        mib = {name: int(kib) / 1024 for name, kib in FIELDS.findall(os.pread(status, 8192, 0))}
        resident = mib[b"VmRSS"]  # gVisor gives neither its peak nor its parts
        shared = mib.get(b"RssShmem", 0)
        owned = mib.get(b"RssAnon", resident) + shared
        return Memory(mib.get(b"VmHWM", resident), resident, owned, mib[b"VmData"], shared)
    except (ProcessLookupError, KeyError):
        return None


def out_of_memory(place: str, limit_mib: int, peak_mib: float, wanted_mib: float | None = None) -> JobFailure:
    wanted = f" when it asked for {wanted_mib:,.0f} MiB more" if wanted_mib and wanted_mib >= 1 else ""
    return JobFailure(
        "out_of_memory",
        f"The job ran out of memory{place}: its limit is {limit_mib:,} MiB, and it had reached "
        f"{peak_mib:,.0f} MiB{wanted}.",
        "Send smaller batches, or raise limits.memory_mib up to the worker's own limit (see /v1/workers). "
        + KEPT_GRAPHS_HINT,
        memory="host",
        limit_mib=limit_mib,
        peak_mib=round(peak_mib, 1),
    )


def too_many_vectors(vectors: Vectors, limit_mib: int) -> JobFailure:
    return JobFailure(
        "out_of_memory",
        f"{vectors.asked} needs at least {vectors.mib:,} MiB for its own vectors, whatever the batches, and the job's "
        f"limit is {limit_mib:,} MiB.",
        _fewer_vectors(vectors),
        memory=vectors.memory,
        limit_mib=limit_mib,
        peak_mib=0,
        vectors_mib=vectors.mib,
        unsplittable="the estimator's own vectors do not fit",
    )


def name_vectors(error: ErrorInfo, vectors: Vectors) -> None:
    """In an out-of-memory of which they were a large part."""
    limit_mib = error.details.get("limit_mib")
    is_theirs = error.details.get("memory") == vectors.memory and "vectors_mib" not in error.details
    if is_theirs and isinstance(limit_mib, int) and vectors.mib >= NOTABLE_SHARE * limit_mib:
        error.message += f" {vectors.asked} needs at least {vectors.mib:,} MiB for its own vectors."
        error.hint, error.details["vectors_mib"] = _fewer_vectors(vectors), vectors.mib


def _fewer_vectors(vectors: Vectors) -> str:
    limit = "device_memory_mib" if vectors.memory == "device" else "memory_mib"
    return f"{vectors.cure} Or raise limits.{limit}, up to the worker's own limit (see /v1/workers)."
