"""Forward plus backward through a reversible network: against revlib, and against stored activations."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.measuring import Figure, medians
from benchmarks.workloads import reversible_case
from gradserve_layers import AdditiveCoupling, Reversible

Pairs = list[tuple[nn.Module, nn.Module]]


def ours(pairs: Pairs, exact: bool = False) -> Callable[[Tensor], Tensor]:
    return Reversible(*(AdditiveCoupling(f, g) for f, g in pairs), exact=exact)


def stored(pairs: Pairs) -> Callable[[Tensor], Tensor]:
    def network(x: Tensor) -> Tensor:
        x1, x2 = x.chunk(2, 1)
        for f, g in pairs:
            x1 = x1 + f(x2)
            x2 = x2 + g(x1)
        return torch.cat([x1, x2], 1)

    return network


def peer(pairs: Pairs) -> Callable[[Tensor], Tensor]:
    import revlib

    return revlib.ReversibleSequential(*(half for pair in pairs for half in pair))


NETWORKS = {"ours": ours, "exact": lambda pairs: ours(pairs, exact=True), "stored": stored, "revlib": peer}


def training_step(name: str, depth: int, device: str) -> Callable[[], None]:
    pairs, x = reversible_case(depth)
    halves = nn.ModuleList(half for pair in pairs for half in pair).to(device)
    network, x = NETWORKS[name](pairs), x.to(device).requires_grad_()

    def step() -> None:
        network(x).square().mean().backward()
        if device == "cuda":
            torch.cuda.synchronize()
        halves.zero_grad()
        x.grad = None

    return step


def figures(device: str) -> Iterator[Figure]:
    times = dict(zip(NETWORKS, medians(*(training_step(it, 32, device) for it in NETWORKS), rounds=15), strict=True))

    def ratio(title: str, a: str, b: str, **target: float) -> Figure:
        detail = f"{times[a] * 1e3:.0f} / {times[b] * 1e3:.0f} ms"
        return Figure(f"Reversible, depth 32: {title}", times[a] / times[b], detail, **target)

    yield ratio("speed against revlib", "revlib", "ours", at_least=0.95)
    yield ratio("time against stored", "ours", "stored")
    yield ratio("time of exact=True against without", "exact", "ours")
    peaks = {name: peak_in_subprocess(name, 128, device) for name in NETWORKS}
    detail = ", ".join(f"{name} {peak:.1f}" for name, peak in peaks.items() if name != "ours")
    yield Figure("Reversible, depth 128: peak MiB", peaks["ours"], detail, at_most=16)


def peak_in_subprocess(name: str, depth: int, device: str) -> float:
    """With a fixed mmap threshold, so that a freed tensor leaves the resident set at once."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    command = [sys.executable, "-m", "benchmarks.reversible", name, str(depth), device]
    root = Path(__file__).parent.parent
    return float(subprocess.check_output(command, env=environment | {"MALLOC_MMAP_THRESHOLD_": "65536"}, cwd=root))


def peak_mib(step: Callable[[], None], device: str) -> float:
    """What one step adds to the memory in use, gradients included."""
    step()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_kib("VmRSS")
    step()
    return (status_kib("VmHWM") - before) / 1024


def status_kib(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


if __name__ == "__main__":
    torch.set_num_threads(2)
    name, depth, device = sys.argv[1:]
    print(peak_mib(training_step(name, int(depth), device), device))
