"""Default threads against a fixed number: on cores that other programs keep busy, and on idle ones."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

import gradserve
from benchmarks.measuring import Figure, medians
from benchmarks.workloads import images, resnet20

CORES = len(os.sched_getaffinity(0))
SPIN = "import time\nend = time.time() + 120\nwhile time.time() < end: pass"  # it ends even if the benchmark is killed
Work = Callable[[gradserve.Client], object]


def figures(device: str) -> Iterator[Figure]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 10)).double()
    data = [(torch.randn(64, 1, 8, 8).double(), torch.randint(10, (64,))) for _ in range(3)]
    resnet, batches = resnet20().eval(), [images(128) for _ in range(3)]

    def tiny(client: gradserve.Client) -> None:
        client.grad(model, data, loss="cross_entropy")

    def small(client: gradserve.Client) -> None:
        client.density(model, data, loss="cross_entropy")

    def large(client: gradserve.Client) -> None:
        client.grad(resnet, batches, loss="cross_entropy")

    def interrupted(client: gradserve.Client) -> None:
        with ExitStack() as load:
            begins = threading.Timer(0.1, load.enter_context, [busy_cores()])
            begins.start()
            small(client)
            begins.join()

    with gradserve.local(device=device) as default:
        with gradserve.local(device=device, threads=CORES) as fixed:
            yield ratio("Idle cores, a tiny job: default threads against all", tiny, default, fixed, 1.05, repeats=40)
            yield ratio("The same for a small density", small, default, fixed, 1.05)
            yield ratio("The same for resnet20's gradient", large, default, fixed, 1.05)
        with gradserve.local(device=device, threads=1) as one:
            with busy_cores():
                yield ratio("Busy cores, a tiny job: default threads against one", tiny, default, one, 2, repeats=10)
                yield ratio("The same for a small density", small, default, one, 2)
            yield ratio("The same, with a load that begins in mid-job", interrupted, default, one, 2)


def ratio(
    name: str, work: Work, ours: gradserve.Client, peer: gradserve.Client, at_most: float, repeats: int = 1
) -> Figure:
    took, peer_took = medians(lambda: work(ours), lambda: work(peer), rounds=5, repeats=repeats)
    return Figure(name, took / peer_took, f"{took * 1e3:.1f} / {peer_took * 1e3:.1f} ms", at_most)


@contextmanager
def busy_cores() -> Iterator[None]:
    others = [subprocess.Popen([sys.executable, "-S", "-c", SPIN]) for _ in range(CORES)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()
