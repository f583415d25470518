"""Which fixed point the default solver finds, how closely at each scale, and what it says when there is none."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from gradserve_layers import DEQ, ConvergenceError, NonFiniteError
from tests.layers.test_deq import SOLVERS, unrolled


class Cell(nn.Linear):
    def forward(self, z, x):
        return torch.tanh(super().forward(z) + x)


@pytest.mark.cpu_only("it is long, and the solver's tests cover the same code")
@pytest.mark.parametrize("seed", range(2))
def test_ordinary_training_goes_on(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 16), DEQ(Cell(16, 16)), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(120):
        x = torch.randn(64, 16)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
        loss.backward()
        optimizer.step()
    assert loss < 0.4


@pytest.mark.parametrize(("gain", "size"), [(1.05, 1e-3), (1.2, 1e-2), (1.5, 1e-4), (3.0, 1e-2)])
@pytest.mark.parametrize("width", [1, 8])
def test_it_finds_the_fixed_point_of_plain_iteration_and_not_the_unstable_one(gain, size, width):
    torch.manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(width, width).cpu())[0].to(torch.empty(0).device)
    weight = rotation * torch.linspace(gain, -0.5, width) @ rotation.T
    x = size * torch.randn(8, width)

    def cell(z, x):
        return torch.tanh(z @ weight + x)

    assert_close(DEQ(cell)(x), unrolled(cell, x, 600), rtol=0, atol=2e-3)


@pytest.mark.parametrize("gain", [-3.0, 1.02, 3.0])
def test_the_only_fixed_point_is_found_though_it_is_unstable(gain):
    x = torch.linspace(1, 2, 6).view(3, 2)
    assert_close(DEQ(lambda z, x: gain * z + x, max_iter=200)(x), x / (1 - gain), rtol=1e-3, atol=0)


@pytest.mark.cpu_only("it is long, and the solver's tests cover the same code")
@pytest.mark.parametrize("seed", range(4))
def test_auto_solves_whatever_one_of_the_others_does(seed):
    torch.manual_seed(seed)
    cell, solvable = Cell(16, 16), []
    cell.weight.data *= 5
    with torch.no_grad():
        for x in 0.1 * torch.randn(6, 1, 16):
            others = [DEQ(cell, solver=solver, on_unconverged="warn") for solver in SOLVERS[1:]]
            with pytest.warns(RuntimeWarning):
                [deq(x) for deq in others]
            solvable += [x] * any(deq.report.forward.converged for deq in others)
        x = torch.cat(solvable)
        z = DEQ(cell)(x)
        assert_close(cell(z, x), z, rtol=0, atol=1e-4)


def test_giving_up_names_the_sample_and_the_cure():
    x = torch.tensor([[0.1], [0.2], [0.3], [0.0]])  # z² + x has no fixed point above a quarter
    with pytest.raises(ConvergenceError, match="in sample 2") as caught:
        DEQ(lambda z, x: z * z + x)(x)
    assert caught.value.details["sample"] == 2
    assert "jacobian_penalty" in caught.value.hint
    with pytest.raises(NonFiniteError, match="in sample 3, scale 1"):
        DEQ(lambda z, x: (x[0], x[1] / x[1]))((x, x))


@settings(max_examples=25)
@given(
    solver=st.sampled_from(SOLVERS),
    ratio=st.sampled_from([1e-12, 1e-7, 1e-4, 1e-2]),
    is_coupled=st.booleans(),
    start=st.sampled_from([0.0, 1.0]),
    seed=st.integers(0, 99),
)
def test_a_small_slow_scale_and_its_gradient_are_held_to_the_tolerance(solver, ratio, is_coupled, start, seed):
    torch.manual_seed(seed)
    x, rates = torch.randn(2, 3, 5), torch.linspace(0.5, 0.8, 5)

    def by(solve, dtype):
        large, small = (part.to(dtype).requires_grad_() for part in x)

        def cell(z, _):
            return 0.1 * z[0] + large, rates.to(dtype) * z[1] + ratio * (small + is_coupled * 0.1 * z[0])

        z = solve(cell, [large, small])
        return z[1], *torch.autograd.grad(z[0].sum() + ratio * z[1].sum(), small)

    found = by(lambda cell, x: DEQ(cell, solver=solver)(x, [torch.full_like(it, start) for it in x]), torch.float32)
    for ours, expected in zip(found, by(lambda cell, x: unrolled(cell, x, 100), torch.float64), strict=True):
        assert ((ours - expected).norm(dim=1) <= 2e-4 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("solver", SOLVERS)
def test_a_scale_that_is_zero_at_the_fixed_point(solver, dtype):
    torch.manual_seed(0)
    x = torch.randn(16, 8, dtype=dtype, requires_grad=True)

    def heavy_ball(state, x):
        z, velocity = state
        velocity = 0.3 * velocity + 0.4 * (x[0] - z - z.tanh())
        return z + velocity, velocity

    z, _ = DEQ(heavy_ball, solver=solver)((x, x))
    assert_close(z + z.tanh(), x, rtol=0, atol=1e-4)
    assert_close(torch.autograd.grad(z.sum(), x)[0], 1 / (2 - z.tanh().square()), rtol=0, atol=1e-4)
