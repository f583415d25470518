"""NVIDIA's GPUs, as its management library describes them. Nothing here starts CUDA."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import pynvml

from gradserve_common.settings import MIB


class Gpu(NamedTuple):
    uuid: str
    name: str
    memory_mib: int | None  # None if it shares the host's


class LostGpu(NamedTuple):
    fault: str


def visible_gpus() -> list[Gpu | LostGpu]:
    """In the order of CUDA_VISIBLE_DEVICES. A card that is split by MIG counts as its instances."""
    with suppress(pynvml.NVMLError), _driver():  # an error here means that there is no driver
        cards = [_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
        if "CUDA_VISIBLE_DEVICES" not in os.environ:
            return [gpu for card in cards for gpu in card.gpus]
        visible: list[Gpu | LostGpu] = []
        for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
            named = _named(entry, cards)
            if not named or (isinstance(named[0], Gpu) and named[0] in visible):
                break  # as in CUDA, the list ends at its first invalid entry
            visible += named
        return visible
    return []


def driver_answers() -> bool:
    with suppress(pynvml.NVMLError), _driver():
        return bool(pynvml.nvmlDeviceGetCount())
    return False


def can_hold_a_spare(gpu: Gpu, own_processes: int) -> bool:
    """Whether one more CUDA context would take memory from nobody but the slot whose processes these are."""
    with suppress(pynvml.NVMLError), _driver():
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        return (
            gpu.memory_mib is not None
            and not _takes_one_process(handle)
            and len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) <= own_processes
        )
    return False


class _Card(NamedTuple):
    uuid: str
    gpus: list[Gpu | LostGpu]


@contextmanager
def _driver() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _card(index: int) -> _Card:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        return _Card(pynvml.nvmlDeviceGetUUID(handle), list(map(_describe, _instances(handle) or [handle])))
    except pynvml.NVMLError as error:
        return _Card("", [LostGpu(str(error))])


def _named(entry: str, cards: list[_Card]) -> list[Gpu | LostGpu]:
    if entry.isdecimal():
        return cards[int(entry)].gpus if int(entry) < len(cards) else []
    if entry.startswith("MIG-"):
        try:
            return [_describe(pynvml.nvmlDeviceGetHandleByUUID(entry))]
        except pynvml.NVMLError as error:
            return [LostGpu(str(error))]
    if not entry.startswith("GPU-"):
        return []
    matches = [card for card in cards if card.uuid.startswith(entry)]
    matches = matches or [card for card in cards if not card.uuid][:1]  # a lost card cannot say its name
    return matches[0].gpus if len(matches) == 1 else []


def _instances(card: object) -> list[object]:
    instances = []
    with suppress(pynvml.NVMLError):  # most cards have no MIG
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(pynvml.NVMLError):  # an empty place, or another container's
                instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return instances


def _describe(handle: object) -> Gpu:
    try:
        memory_mib = pynvml.nvmlDeviceGetMemoryInfo(handle).total // MIB
    except pynvml.NVMLError_NotSupported:
        memory_mib = None
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), memory_mib)


def _takes_one_process(handle: object) -> bool:
    with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument):  # a MIG instance has no mode
        return bool(pynvml.nvmlDeviceGetComputeMode(handle) != pynvml.NVML_COMPUTEMODE_DEFAULT)
    return False
