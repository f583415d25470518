"""What daily use costs: training through `client.remote`, and starting the command line and the service."""

import copy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import gradserve
from benchmarks.measuring import Figure, medians
from benchmarks.service import Tiny, extra_ms, tiny_layers
from benchmarks.workloads import images, resnet20

HELP = (sys.executable, str(Path(sys.executable).with_name("gradserve")), "--help")
FIRST_JOB = """
import sys, torch, gradserve

with gradserve.local(device=sys.argv[1]) as client:
    client.grad(torch.nn.Linear(8, 4), torch.ones(2, 8), loss="sum")
    print(flush=True)
"""


def figures(device: str) -> Iterator[Figure]:
    yield from command_line()
    yield first_answer(device)
    with gradserve.local(device=device, threads=2) as client:
        yield from remote_step(client, device)
        yield remote_own_code(client)


def training_step(model: nn.Module, device: str) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step() -> float:
        x, y = (it.to(device) for it in images(128))  # as in training, neither the weights nor the batch repeats
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def remote_step(client: gradserve.Client, device: str) -> Iterator[Figure]:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # as in a job
    model = resnet20()
    remotes = client.remote(model), client.remote(model, isolation="fresh")  # which keeps no graph
    steps = (
        *(training_step(remote, "cpu") for remote in remotes),
        training_step(copy.deepcopy(model).to(device), device),
    )
    ours, unkept, local = medians(*steps, rounds=4, repeats=3)
    name = "A remote training step of resnet20, against a local one"
    yield Figure(name, ours / local, f"{ours * 1e3:.0f} / {local * 1e3:.0f} ms", 1.35)
    yield Figure("The same with no graph kept", unkept / local, f"{unkept * 1e3:.0f} ms")


def remote_own_code(client: gradserve.Client) -> Figure:
    def step(model: nn.Module) -> Callable[[], object]:
        remote = client.remote(model)
        return lambda: remote(torch.randn(8, 8)).sum().backward()

    ours, peer = medians(step(Tiny()), step(tiny_layers()), rounds=5, repeats=20)
    return extra_ms("What code adds to a remote call and its backward, in ms", ours, peer)


def until_it_prints(program: str, *arguments: str) -> float:
    """What it does afterwards, such as exiting, is not counted."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", program, *arguments], stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            raise AssertionError("the program failed")
        return time.perf_counter() - started


def first_answer(device: str) -> Figure:
    rounds = [
        (until_it_prints(FIRST_JOB, device), until_it_prints("import torch; print(flush=True)")) for _ in range(5)
    ]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    return Figure("The first answer of local(), in imports of torch", ours / peer, f"{ours:.2f} / {peer:.2f} s", 3)


def command_line() -> Iterator[Figure]:
    def run(*command: str) -> str:
        return subprocess.run(command, capture_output=True, text=True, check=True).stderr

    report = run(HELP[0], "-X", "importtime", *HELP[1:])
    packages = [line.rpartition("|")[2].strip().partition(".")[0] for line in report.splitlines()]
    yield Figure("Modules of torch that gradserve --help imports", packages.count("torch"), f"of {len(packages)}", 0)
    ours, peer = medians(lambda: run(*HELP), lambda: run(sys.executable, "-c", "import torch"), rounds=7)
    yield Figure("gradserve --help, against import torch", ours / peer, f"{ours * 1e3:.0f} / {peer * 1e3:.0f} ms", 0.2)
