"""The error of a job that ran out of memory, on the host or on the device."""

import re
from contextlib import suppress

import torch

from gradserve_common.protocol.errors import JobFailure
from gradserve_curvature import is_out_of_memory
from gradserve_worker.memory import KEPT_GRAPHS_HINT, MIB, out_of_memory
from gradserve_worker.sandbox.faults.cuda import cuda_number
from gradserve_worker.sandbox.faults.memory_limit import MemoryLimit
from gradserve_worker.sandbox.faults.sendable import text_of

WANTED = re.compile(r"(?:[Tt]ried|Unable) to allocate ([\d]+\.?\d*) (bytes|[KMGTPE]iB)")


def starvation(error: BaseException, place: str, memory: MemoryLimit) -> JobFailure | None:
    if is_out_of_memory(error, on="host"):
        return out_of_memory(place, memory.host_mib, memory.peak_mib(), _wanted_mib(error))
    if is_out_of_memory(error, on="device"):
        return _device_out_of_memory(error, place, memory)
    return None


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
