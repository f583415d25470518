"""Tries this machine's devices as a worker would, and prints what it finds as JSON, for `gradserve doctor`."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import landlockpy
import pynvml

from gradserve_common.settings import Misconfigured, Settings, load_settings
from gradserve_worker.supervisor.machine.devices import Device, plan_devices
from gradserve_worker.supervisor.machine.gpus import LostGpu, visible_gpus
from gradserve_worker.supervisor.machine.installed_torch import installed_torch
from gradserve_worker.supervisor.sandboxes.pool import Sandboxes
from gradserve_worker.supervisor.sandboxes.self_test import self_test

AT_ONCE = 2  # each trial imports torch, perhaps within the memory limit of a worker that is busy
NVIDIA, DISPLAY_CLASS = "0x10de", "0x03"


async def check_up(settings: Settings) -> dict[str, Any]:
    devices, refusal, room = {}, None, asyncio.Semaphore(AT_ONCE)
    try:
        devices = {device.label: device for device in plan_devices(settings)}
    except Misconfigured as error:
        refusal = str(error)
    return {
        "torch": installed_torch()._asdict(),
        "driver": _driver(wanted=settings.device != "cpu"),
        "refusal": refusal,
        "lost_gpus": {} if settings.device == "cpu" else _lost_gpus(),
        "devices": await asyncio.gather(*(_try(device, settings, room) for device in devices.values())),
        "landlock_abi": _landlock_abi(),
        "confinement_required": settings.require_confinement,
    }


async def _try(device: Device, settings: Settings, room: asyncio.Semaphore) -> dict[str, Any]:
    async with room:
        sandboxes = Sandboxes(device, settings)
        try:
            fault, confinement = await self_test(sandboxes)
        finally:
            await sandboxes.close()
    held = confinement and {"applied": confinement.applied, "missing": confinement.missing}
    return {"label": device.label, "name": device.name, "fault": fault, "confinement": held}


def _lost_gpus() -> dict[str, str]:
    return {f"cuda:{index}": gpu.fault for index, gpu in enumerate(visible_gpus()) if isinstance(gpu, LostGpu)}


def _driver(*, wanted: bool) -> dict[str, Any]:
    driver: dict[str, Any] = {"installed": False, "fault": None, "version": None, "cuda_major": None}
    if not wanted:
        return driver
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = isinstance(error, pynvml.NVMLError_LibraryNotFound | pynvml.NVMLError_DriverNotLoaded)
        return driver | {"installed": not absent, "fault": None if absent and not _has_card() else str(error)}
    with suppress(pynvml.NVMLError):
        driver["version"] = pynvml.nvmlSystemGetDriverVersion()
        driver["cuda_major"] = pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    pynvml.nvmlShutdown()
    return driver | {"installed": True}


def _has_card() -> bool:
    with suppress(OSError):
        return any(
            (card / "vendor").read_text().startswith(NVIDIA) and (card / "class").read_text().startswith(DISPLAY_CLASS)
            for card in Path("/sys/bus/pci/devices").iterdir()
        )
    return False


def _landlock_abi() -> int:
    with suppress(OSError):
        return landlockpy.abi_version()
    return 0


if __name__ == "__main__":
    print(json.dumps(asyncio.run(check_up(load_settings()))))
