"""This machine's devices and confinement, as a process of the worker's finds them."""

import json
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from gradserve.admin import WORKER_MODULES
from gradserve.admin.doctor.findings import Finding

SECONDS = 240
STUCK = "Check that `nvidia-smi` and `python -c 'import torch'` answer. A driver that hangs needs a reboot."
CUDA_TORCH = (
    "Install a CUDA build of torch (in Docker, use docker-compose.gpu.yml), or set GRADSERVE_DEVICE=cpu "
    "to leave the GPUs alone."
)


def check_machine() -> Iterator[Finding]:
    if missing := [name for name in WORKER_MODULES if find_spec(name) is None]:
        message = f"There is no {missing[0]} here. Devices and confinement are checked by running doctor on a worker."
        yield Finding("devices", "skipped", message)
        return
    command = [sys.executable, "-P", "-m", "gradserve_worker.supervisor.checkup"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS, check=False)
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip()[-500:]
        yield Finding("devices", "broken", f"Their trial ended with status {done.returncode}. {last_words}", STUCK)
        return
    report = json.loads(done.stdout.splitlines()[-1])
    yield from check_devices(report)
    yield from check_confinement(report)


def check_devices(report: dict[str, Any]) -> Iterator[Finding]:
    driver = report["driver"]
    if driver["fault"]:
        fix = (
            "Make `nvidia-smi` work: install NVIDIA's driver, or reboot after upgrading it. A container needs the "
            "NVIDIA Container Toolkit and docker-compose.gpu.yml. Or set GRADSERVE_DEVICE=cpu."
        )
        message = f"NVIDIA's driver does not answer ({driver['fault']}), so no GPU is used."
        yield Finding("devices", "broken" if driver["installed"] else "warning", message, fix)
    if report["refusal"]:
        fix = "Check GRADSERVE_DEVICE, GRADSERVE_CPU_SLOTS and CUDA_VISIBLE_DEVICES."
        yield Finding("devices", "broken", report["refusal"], fix)
    for label, fault in report["lost_gpus"].items():
        fix = "See `nvidia-smi`, and restart the worker once it is back. CUDA_VISIBLE_DEVICES can leave it out."
        yield Finding("devices", "broken", f"NVIDIA's driver cannot describe {label}: {fault}.", fix)
    for device in report["devices"]:
        name = f"{device['label']} ({device['name']})"
        if device["fault"]:
            cause, fix = _diagnose(device, report)
            yield Finding("devices", "broken", f"{name} does not work: {cause}", fix)
        else:
            message = f"{name} ran a convolution and its backward in a sandbox, on torch {report['torch']['version']}."
            yield Finding("devices", "ok", message)
    if driver["version"] and not any(device["label"].startswith("cuda") for device in report["devices"]):
        fix = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        yield Finding("devices", "warning", f"NVIDIA's driver {driver['version']} shows this user no GPU.", fix)


def _diagnose(device: dict[str, Any], report: dict[str, Any]) -> tuple[str, str]:
    torch, driver = report["torch"], report["driver"]
    if not device["label"].startswith("cuda"):
        return device["fault"], "Install a torch that gradserve is tested on, and see that memory is free."
    if torch["cuda"] is None:
        return f"torch {torch['version']} is built without CUDA.", CUDA_TORCH
    needed = int(torch["cuda"].partition(".")[0])
    if driver["cuda_major"] and driver["cuda_major"] < needed:  # minor versions are compatible
        return (
            f"torch is built for CUDA {torch['cuda']}, and driver {driver['version']} serves {driver['cuda_major']}.",
            f"Upgrade the driver to one for CUDA {needed}, or install a torch built for CUDA {driver['cuda_major']}.",
        )
    return device["fault"], (
        "See in `nvidia-smi` that the GPU is healthy and has free memory, and that this build of torch is for its "
        "generation. CUDA_VISIBLE_DEVICES can leave it out."
    )


def check_confinement(report: dict[str, Any]) -> Iterator[Finding]:
    tried = [device["confinement"] for device in report["devices"] if device["confinement"]]
    if not tried:
        yield Finding("confinement", "skipped", "No sandbox ran.")
        return
    names = {"landlock": f"Landlock (ABI {report['landlock_abi']})", "seccomp": "seccomp"}
    if held := [name for part, name in names.items() if all(part in trial["applied"] for trial in tried)]:
        yield Finding("confinement", "ok", f"Jobs are held by {' and '.join(held)}.")
    for missing in dict.fromkeys(missing for trial in tried for missing in trial["missing"]):
        fix = (
            "Give the machine what that names; in a container, its seccomp profile must allow it too. "
            "Until then, give keys only to people whom you would give a shell. Where keys name two or more tenants, "
            "a worker here takes no jobs, unless it has GRADSERVE_TRUST_TENANTS=1."
        )
        yield Finding("confinement", "broken" if report["confinement_required"] else "warning", missing, fix)
