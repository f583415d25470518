"""Shares this machine out among slots: one for each GPU, found without starting CUDA, and some for the CPU."""

import os
import platform
import shutil
import tempfile
from dataclasses import dataclass

import structlog

from gradserve_common import cgroups
from gradserve_common.settings import MIB, Misconfigured, Settings
from gradserve_common.store.queue.tickets import Pool
from gradserve_worker.supervisor.machine.gpus import Gpu, visible_gpus

JOBS_SHARE_OF_MEMORY = 0.8
JOBS_SHARE_OF_FREE_DISK = 0.5

log = structlog.get_logger()


@dataclass(frozen=True)
class Device:
    """What one slot owns."""

    label: str  # `cpu`, or `cuda:1` for the second GPU that this worker may see
    threads: int
    memory_mib: int
    scratch_mib: int
    shares_cores: bool
    adapts_threads: bool  # to the cores that other programs leave
    gpu: Gpu | None = None

    @property
    def torch_name(self) -> str:
        """A slot's sandbox sees no GPU but its own, so it needs no index."""
        return self.label.partition(":")[0]

    @property
    def pool(self) -> Pool:
        return "cpu" if self.label == "cpu" else "cuda"

    @property
    def device_memory_mib(self) -> int | None:
        return None if self.gpu is None else self.gpu.memory_mib or cgroups.memory_bytes() // MIB

    @property
    def name(self) -> str:
        return self.gpu.name if self.gpu else platform.machine()


def plan_devices(settings: Settings) -> list[Device]:
    wanted: list[tuple[str, Gpu | None]] = [] if settings.device == "cpu" else [*_gpus_for(settings.device).items()]
    if settings.device in ("auto", "cpu"):
        wanted += [("cpu", None)] * settings.cpu_slots
    if not wanted:
        raise Misconfigured("This worker would have no slot: it has no GPU, and GRADSERVE_CPU_SLOTS is 0.")
    cores = _cores()
    threads = settings.threads or max(1, cores // len(wanted))
    memory_mib = settings.memory_mib or int(cgroups.memory_bytes() * JOBS_SHARE_OF_MEMORY / len(wanted) / MIB)
    free_mib = shutil.disk_usage(tempfile.gettempdir()).free / MIB
    scratch_mib = settings.scratch_mib or max(memory_mib, int(free_mib * JOBS_SHARE_OF_FREE_DISK / len(wanted)))
    shares_cores, adapts_threads = threads * len(wanted) > cores, settings.threads is None and threads > 1
    return [Device(label, threads, memory_mib, scratch_mib, shares_cores, adapts_threads, gpu) for label, gpu in wanted]


def _gpus_for(device: str) -> dict[str, Gpu]:
    """By label. A lost GPU keeps its number, and keeps no other device from working."""
    visible = {f"cuda:{index}": gpu for index, gpu in enumerate(visible_gpus())}
    wanted = {label: gpu for label, gpu in visible.items() if device in ("auto", "cuda", label)}
    working = {label: gpu for label, gpu in wanted.items() if isinstance(gpu, Gpu)}
    faults = " ".join(
        f"NVIDIA's driver cannot describe {label}: {gpu.fault}."
        for label, gpu in wanted.items()
        if not isinstance(gpu, Gpu)
    )
    if not working and device != "auto":
        cause = faults or f"This worker sees {len(visible)} GPUs."
        cure = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        raise Misconfigured(f"The device {device} was asked for. {cause} {cure}")
    if faults:
        log.error(f"{faults} It gets no slot until the worker starts again.")
    return working


def _cores() -> int:
    return min([len(os.sched_getaffinity(0)), *cgroups.core_limits()])
