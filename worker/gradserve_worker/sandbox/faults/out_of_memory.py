"""Running out of memory, on the host or on the device, in all of its disguises."""

import errno
import re
from contextlib import suppress

import torch

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.memory import KEPT_GRAPHS_HINT, out_of_memory
from gradserve_worker.sandbox.faults.cuda import MEMORY_ALLOCATION, cuda_number
from gradserve_worker.sandbox.faults.memory_limit import MIB, MemoryLimit
from gradserve_worker.sandbox.faults.sendable import text_of

ON_HOST = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|could not create a primitive$|can't start new thread"
    r"|std::bad_alloc|Cannot allocate memory|failed to map segment from shared object|cannot map zero-fill pages"
    r"|Unable to allocate [\d.]+ \w+ for an array|DFTI ERROR: Not enough memory|HOST_ALLOCATION_FAILED",
    re.MULTILINE,
)
ON_DEVICE = re.compile(
    r"\bCU[A-Z_]+_ALLOC(ATION)?_FAILED|CUDA (driver error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    # On MIG, torch fails as it asks who holds the memory, for its own message.
    r"|NVML_SUCCESS == .* INTERNAL ASSERT FAILED at .*CUDACachingAllocator"
)
WANTED = re.compile(r"(?:[Tt]ried|Unable) to allocate ([\d]+\.?\d*) (bytes|[KMGTPE]iB)")


def is_starved(error: BaseException) -> bool:
    return _on_host(error) or _on_device(error)


def starvation(error: BaseException, place: str, memory: MemoryLimit) -> JobFailure | None:
    if _on_host(error):
        return out_of_memory(place, memory.host_mib, memory.peak_mib(), _wanted_mib(error))
    if _on_device(error):
        return _device_out_of_memory(error, place, memory)
    return None


def _on_host(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    return ON_HOST.search(text_of(error)) is not None


def _on_device(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError) or cuda_number(error) == MEMORY_ALLOCATION:
        return True
    return ON_DEVICE.search(text_of(error)) is not None


def _wanted_mib(error: BaseException) -> float | None:
    wanted = WANTED.search(text_of(error))
    return None if wanted is None else float(wanted[1]) * 2.0 ** (10 * "bKMGTPE".index(wanted[2][0])) / MIB


def _device_out_of_memory(error: BaseException, place: str, memory: MemoryLimit) -> JobFailure:
    limit_mib, peak_mib = memory.device_mib, round(memory.device_peak_mib(), 1)
    wanted_mib, others_mib, number = _wanted_mib(error), _held_by_others_mib(), cuda_number(error)
    limit = "the whole GPU" if limit_mib is None else f"{limit_mib:,} MiB"
    wanted = f" when it asked for {wanted_mib:,.0f} MiB more" if wanted_mib and wanted_mib >= 1 else ""
    others = "" if others_mib is None else f" Other processes, and CUDA itself, held {others_mib:,} MiB of the GPU."
    return JobFailure(
        "out_of_memory",
        f"The job ran out of GPU memory{place}: its limit is {limit}, and it had reached {peak_mib:,.0f} MiB{wanted}."
        + others,
        "Send smaller batches, raise limits.device_memory_mib, or free the GPU of other processes. " + KEPT_GRAPHS_HINT,
        memory="device",
        limit_mib=limit_mib,
        peak_mib=peak_mib,
        others_mib=others_mib,
        **({} if number is None else {"cuda_error": number}),
    )


def _held_by_others_mib() -> int | None:
    if not torch.cuda.is_initialized():
        return None
    with suppress(Exception):
        free, total = torch.cuda.mem_get_info()
        return max(0, total - free - torch.cuda.memory_reserved()) // MIB
    with suppress(Exception):  # there was no room even for a context, but NVML needs none
        return max(0, torch.cuda.device_memory_used() - torch.cuda.memory_reserved()) // MIB
    return None
