"""What the service adds to a computation: for a tiny job, for a long one, and after a crash."""

import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradserve
from benchmarks.bare import bare_request
from benchmarks.measuring import Figure, medians, seconds
from benchmarks.workloads import images, resnet20
from gradserve_curvature import Hessian


class Tiny(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(torch.tanh(self.first(x)))


def tiny_layers() -> nn.Module:
    """As `Tiny`, with no code of its own."""
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


class Segfaults(Tiny):
    def forward(self, x: Tensor) -> Tensor:
        ctypes.string_at(0)
        return x


def figures(device: str) -> Iterator[Figure]:
    with gradserve.local(device=device, threads=2, api_keys="ann:anns-key") as client, bare_request() as bare:
        yield tiny_job(client, bare)
        yield own_code(client)
        yield from heavy_imports(client)
        yield after_a_crash(client, bare)
        yield from long_job(client, device)


def tiny_grad(client: gradserve.Client, model: nn.Module) -> None:
    # As in training, neither the weights nor the batch has been sent before.
    with torch.no_grad():
        next(model.parameters()).add_(1e-4)
    client.grad(model, (torch.randn(8, 8), torch.randint(4, (8,))), loss="cross_entropy")


def tiny_job(client: gradserve.Client, bare: Callable[[], object]) -> Figure:
    model = tiny_layers()
    ours, peer = medians(lambda: tiny_grad(client, model), bare, rounds=20, repeats=50)
    return Figure(
        "A tiny grad job with no code, in bare requests", ours / peer, f"{ours * 1e3:.2f} / {peer * 1e3:.2f} ms", 10
    )


def own_code(client: gradserve.Client) -> Figure:
    """In runs of jobs, so that each waits for the forks that the last ones left to do."""
    own, layers = Tiny(), tiny_layers()
    ours, peer = medians(lambda: tiny_grad(client, own), lambda: tiny_grad(client, layers), rounds=5, repeats=30)
    return extra_ms("What code of its own adds to a tiny job, in ms", ours, peer)


def heavy_imports(client: gradserve.Client) -> Iterator[Figure]:
    layers, batch = tiny_layers(), (torch.randn(8, 8), torch.randint(4, (8,)))
    for library in ("lightning", "sklearn.linear_model", "transformers.modeling_utils"):
        if find_spec(library.partition(".")[0]) is None:  # as on a GPU machine with no network
            continue
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "net.py")).write_text(f"import {library}\nfrom torch.nn import Linear\n")
            model = gradserve.Source(path, "Linear", args=[8, 4], checkpoint=nn.Linear(8, 4).state_dict())
            job = partial(client.grad, model, batch, loss="cross_entropy")
            job()  # it imports the library itself, and the next waits while a nursery does
            ours, peer = medians(job, lambda: tiny_grad(client, layers), rounds=3, repeats=15)
        yield extra_ms(f"The same, if that code imports {library.partition('.')[0]}", ours, peer)


def extra_ms(name: str, ours: float, peer: float) -> Figure:
    return Figure(name, (ours - peer) * 1e3, f"{ours * 1e3:.1f} - {peer * 1e3:.1f} ms", 40)


def after_a_crash(client: gradserve.Client, bare: Callable[[], object]) -> Figure:
    sound, broken = Tiny(), Segfaults()

    def crash_and_go_on() -> None:
        try:
            tiny_grad(client, broken)
        except gradserve.Crashed:
            tiny_grad(client, sound)
        else:
            raise AssertionError("the job did not crash")

    crashes, requests = [], []
    for _ in range(15):
        time.sleep(0.5)  # a crash is an event in a settled service, which has its spares
        requests += [seconds(bare) for _ in range(50)]
        crashes.append(seconds(crash_and_go_on))
    ours, peer = statistics.median(crashes), statistics.median(requests)
    detail = f"{ours * 1e3:.1f} / {peer * 1e3:.2f} ms"
    return Figure("A segfault's error and the next answer, in bare requests", ours / peer, detail, 50)


def long_job(client: gradserve.Client, device: str) -> Iterator[Figure]:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # as in a job
    model, batches = resnet20().eval().to(device), [images(32) for _ in range(20)]
    parameters = dict(model.named_parameters())
    vector = {name: torch.randn_like(parameter) for name, parameter in parameters.items()}
    data = client.upload(batches)

    def by_hand() -> list[Tensor]:
        total = [torch.zeros_like(parameter) for parameter in parameters.values()]
        for x, y in batches:
            loss = F.cross_entropy(model(x.to(device)), y.to(device)) / len(batches)
            gradient = torch.autograd.grad(loss, list(parameters.values()), create_graph=True)
            product = torch.autograd.grad(gradient, list(parameters.values()), list(vector.values()))
            torch._foreach_add_(total, product)
        return [part.cpu() for part in total]

    ours, library, plain = medians(
        lambda: client.hvp(model, data, vector=vector, loss="cross_entropy"),
        lambda: [part.cpu() for part in (Hessian(model, batches, "cross_entropy", memory_budget=0) @ vector).values()],
        by_hand,
        rounds=5,
    )
    name = "hvp on resnet20, 20 batches, against one's own process"
    yield Figure(name, ours / library, f"{ours:.2f} / {library:.2f} s", 1.15)
    yield Figure("The same, against plain double backward", ours / plain, f"{ours:.2f} / {plain:.2f} s", 1.15)
