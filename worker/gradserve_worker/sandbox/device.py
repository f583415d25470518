"""The slot's device, from inside a sandbox."""

import os

import torch


def select(name: str) -> torch.device:
    return torch.device(name) if name == "cpu" else torch.device(name, 0)


def seed(device: torch.device, value: int) -> None:
    """As `torch.manual_seed`, which is slow for visiting every kind of device."""
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)


def wait_for_each_kernel() -> None:
    """So that a kernel's error is raised at the line that launched it. CUDA reads this once, as it starts."""
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"


def waits_for_each_kernel() -> bool:
    return os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
