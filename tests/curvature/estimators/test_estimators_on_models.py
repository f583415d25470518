"""The estimators on a small network's Hessian, against the dense one."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradserve_curvature import DataError, Hessian, density, diagonal, eigen, solve, trace
from tests.curvature.oracle import assert_near


@pytest.fixture(params=[torch.float64, torch.float32], ids=["float64", "float32"])
def case(request):
    """A damped Hessian over ragged batches, and its dense float64 matrix."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
        x, y = torch.randn(20, 4), torch.randint(3, (20,))

    def loss(flat):
        w1, b1, w2, b2 = flat.split([20, 5, 15, 3])
        return F.cross_entropy(F.linear(F.linear(x.double(), w1.view(5, 4), b1).tanh(), w2.view(3, 5), b2), y)

    dense = torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(model.parameters()).double())
    data = list(zip(x.to(request.param).split([13, 7]), y.split([13, 7]), strict=True))
    return Hessian(model.to(request.param), data, "cross_entropy", damping=0.5), dense + 0.5 * torch.eye(43)


def test_eigen(case):
    hessian, dense = case
    values = torch.linalg.eigvalsh(dense)
    assert_near(eigen(hessian, 2, which="smallest").eigenvalues, values[:2], rtol=1e-4, atol=0)
    result = eigen(hessian, 3)
    assert_near(result.eigenvalues, values.flip(0)[:3], rtol=1e-4, atol=0)
    assert result.eigenvectors["0.weight"].shape == (3, 5, 4)
    with pytest.raises(DataError, match="In start: The vector lacks"):
        eigen(hessian, start={})


def test_solve(case):
    hessian, dense = case
    solution = solve(hessian, {name: torch.ones_like(it) for name, it in hessian.parameters.items()}).solution
    flat = torch.cat([it.flatten() for it in solution.values()]).double()
    assert (dense @ flat - 1).norm() <= 1e-4 * 43**0.5


def test_trace_diagonal_and_density(case):
    hessian, dense = case
    assert trace(hessian).per_parameter["2.bias"] == pytest.approx(float(dense[-3:, -3:].trace()), rel=1e-5)
    estimate = trace(hessian, max_products=30)
    assert abs(estimate.trace - float(dense.trace())) < 3 * estimate.std_error
    expected = dense.diag()[:20].view(5, 4).to(hessian.dtype)
    assert_near(diagonal(hessian).diagonal["0.weight"], expected)
    top = float(torch.linalg.eigvalsh(dense)[-1])
    assert float(density(hessian, steps=20, probes=2).nodes.max()) == pytest.approx(top, rel=1e-4)
