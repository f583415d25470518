"""interp1d, forward and backward, against torchinterp1d's forward under plain autograd."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch
import torchinterp1d
from torch import Tensor

from benchmarks.measuring import Figure, medians
from benchmarks.workloads import interp_case
from gradserve_layers import interp1d

FIRST_CALLS = """
import sys, time, torch
from gradserve_layers import interp1d

x = torch.arange(32.0, device=sys.argv[1])
for _ in range(2):
    started = time.perf_counter()
    interp1d(x, x.expand(8, -1), x[:5] + 0.5).cpu()
    print(time.perf_counter() - started)
"""


def peer(x: Tensor, y: Tensor, xnew: Tensor) -> Tensor:
    """Its forward as a plain function, since its backward calls itself without end."""
    return torchinterp1d.Interp1d.forward(SimpleNamespace(save_for_backward=lambda *_: None), x, y, xnew)


def figures(device: str) -> Iterator[Figure]:
    x, y, xnew = (it.to(device) for it in interp_case())
    yield speedup("interp1d, times as fast as torchinterp1d", x, y, xnew, at_least=1.5)
    # Knots that crowd into few buckets are the worst case of the search.
    crowded = torch.logspace(0, 12, x.shape[1], device=device) * x[:, :1]
    yield speedup("The same, knots over 12 decades", crowded, y, x[:, :1] * 1e12 ** torch.rand_like(xnew))
    yield speedup("The same, one curve for 200 rows", x[0], y[0], xnew[:200])
    yield speedup("The same, 8 rows of 32", x[:8, :32], y[:8, :32], xnew[:8, :32] / 32, repeats=50)
    first, second = map(float, subprocess.check_output([sys.executable, "-c", FIRST_CALLS, device]).split())
    yield Figure("A process's first call, in ms", first * 1e3, f"its second takes {second * 1e3:.1f}")


def speedup(name: str, x: Tensor, y: Tensor, xnew: Tensor, at_least: float | None = None, repeats: int = 2) -> Figure:
    inputs = [it.clone().requires_grad_() for it in (x, y, xnew)]
    cotangent = torch.randn_like(xnew)

    def step(function: Callable[..., Tensor]) -> list[Tensor]:
        value = function(*inputs)
        gradients = torch.autograd.grad(value, inputs, cotangent)
        if value.is_cuda:
            torch.cuda.synchronize()
        return [value.detach(), *gradients]

    # The two differ at a query that falls on a knot, where the peer takes the segment to the left.
    for mine, theirs in zip(step(interp1d), step(peer), strict=True):
        if (mine - theirs).abs().median() > 1e-3 * theirs.abs().mean():
            raise AssertionError(f"{name}: the two do not agree")
    ours, other = medians(lambda: step(interp1d), lambda: step(peer), rounds=9, repeats=repeats)
    return Figure(name, other / ours, f"{ours * 1e3:.2f} / {other * 1e3:.2f} ms", at_least=at_least)
