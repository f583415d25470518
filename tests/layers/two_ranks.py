"""`python two_ranks.py RANK STORE`: one of two processes whose DEQs share their batch statistics."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.testing import assert_close

from gradserve_layers import DEQ, ConvergenceError


def cell_with(mean_of):
    return lambda z, x: torch.tanh(x[1] * (z - 0.5 * mean_of(z)) @ ROTATION + x[0])


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        dist.all_reduce(total := part.clone())
        return total

    @staticmethod
    def backward(ctx, g):
        return Total.apply(g)


def shared_mean(z):
    return Total.apply(z.mean(0)) / 2


def shared_value(z):
    return functional.all_reduce(z.mean(0), "sum", dist.group.WORLD).wait() / 2


rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", timedelta(seconds=20), 2, rank)
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
ROTATION = torch.linalg.qr(torch.randn(4, 4))[0]
inputs, gains = 0.2 * torch.randn(2, 3, 4), torch.tensor([0.05, 0.7]).view(2, 1, 1)  # one rank is far slower
inputs.requires_grad_()
joined = torch.zeros(2, 3, 4)
for _ in range(100):
    joined = cell_with(lambda z: z.mean((0, 1)))(joined, (inputs, gains))

for solver, weightings in (("auto", [[0.0, 1.0], [1.0, 1e-100]]), ("broyden", [[1.0, 1.0]])):
    for weights in weightings:
        (expected,) = torch.autograd.grad((joined.sum((1, 2)) * torch.tensor(weights)).sum(), inputs, retain_graph=True)
        x = inputs[rank].detach().requires_grad_()
        z = DEQ(cell_with(shared_mean), tol=1e-9, solver=solver)((x, gains[rank]), torch.zeros(3, 4))
        assert_close(z, joined[rank])
        assert_close(torch.autograd.grad(z.sum() * weights[rank], x)[0], expected[rank], rtol=1e-6, atol=1e-7)

with torch.no_grad():
    assert_close(DEQ(cell_with(shared_value), tol=1e-9)((x, gains[rank]), torch.zeros(3, 4)), joined[rank])

with pytest.raises(ConvergenceError) as caught:  # on both, though only one has no fixed point
    DEQ(lambda z, x: rank * z + 1 + 0 * shared_mean(z), max_iter=20, solver="fixed_point")(x)
assert ("sample" in caught.value.details) == (rank == 1)

if rank == 0:  # with no collective in its cell, a rank waits for nobody
    DEQ(lambda z, x: z / 2 + x)(x).sum().backward()
dist.barrier()
dist.destroy_process_group()
