"""A DEQ's forward and backward pass, against torchdeq at its best settings, and how right each gradient is."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torchdeq import get_deq
from torchdeq.solver import get_solver, register_solver

from benchmarks.measuring import Figure, medians
from benchmarks.workloads import deq_case
from gradserve_layers import DEQ

# torchdeq hands a solver's options to the forward solve only, but a registered solver serves both ways.
register_solver("tuned_anderson", partial(get_solver("anderson"), m=6, lam=1e-10))

# The tolerance, torchdeq's fastest solver, the speed-up to reach, and the steps that unroll to an error below 1e-6.
CASES = {"dense": (1e-5, "tuned_anderson", 2.0, 250), "conv": (3e-5, "fixed_point_iter", 1.2, 40)}


def figures(device: str) -> Iterator[Figure]:
    torch.backends.cudnn.allow_tf32 = False  # its rounding is above these tolerances
    for name in CASES:
        yield from case(name, device)


def case(name: str, device: str) -> Iterator[Figure]:
    tol, solver, speedup, steps = CASES[name]
    cell, x = (part.to(device) for part in deq_case(name))
    cotangent = torch.randn_like(x)
    layer = DEQ(cell, tol=tol)
    settings = {"solver": solver, "tol": tol, "max_iter": 200, "stop_mode": "rel"}
    other = get_deq(ift=True, **{f"{way}_{key}": value for way in "fb" for key, value in settings.items()})

    def theirs(x: Tensor) -> Tensor:
        return other(lambda z: cell(z, x), torch.zeros_like(x))[0][-1]

    runs = [partial(gradients, solve, cell, x, cotangent) for solve in (layer, theirs)]
    ours, peer = medians(*runs, rounds=11)
    counts = f"{layer.report.forward.evaluations} + {layer.report.backward.evaluations} evaluations"
    detail = f"{peer * 1e3:.0f} / {ours * 1e3:.0f} ms, {counts}"
    yield Figure(f"DEQ {name}, speed against torchdeq", peer / ours, detail, at_least=speedup)

    exact_cell = copy.deepcopy(cell).double()
    exact = gradients(partial(unrolled, exact_cell, steps), exact_cell, x.double(), cotangent.double())
    ours, peer = (max(float((a - b).norm() / b.norm()) for a, b in zip(run(), exact, strict=True)) for run in runs)
    yield Figure(f"DEQ {name}, worst gradient's relative error", ours, f"torchdeq: {peer:.2g}", at_most=2e-4)


def gradients(solve: Callable[[Tensor], Tensor], cell: nn.Module, x: Tensor, cotangent: Tensor) -> list[Tensor]:
    """By the input and by each parameter. The copy to the CPU waits for the device."""
    x = x.detach().requires_grad_()
    cell.zero_grad()
    solve(x).backward(cotangent)
    return [tensor.grad.cpu() for tensor in (x, *cell.parameters())]


def unrolled(cell: nn.Module, steps: int, x: Tensor) -> Tensor:
    z = torch.zeros_like(x)
    for _ in range(steps):
        z = cell(z, x)
    return z
