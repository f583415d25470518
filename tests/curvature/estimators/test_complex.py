"""Every matrix and estimator on complex parameters, against dense matrices of their real and imaginary parts."""

import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian

from gradserve_curvature import GGN, Fisher, Hessian, density, diagonal, eigen, influence, solve, trace
from tests.curvature.oracle import assert_near, randn

pytestmark = pytest.mark.cpu_only("the stand-in device has no conjugate views")


def network(x, gain, modes):
    mixed = (x * gain).tanh().to(modes.dtype) @ modes
    return (mixed * mixed.conj().roll(1, 1)).imag + mixed.real


class Net(nn.Module):
    def __init__(self, has_real):
        super().__init__()
        self.gain = nn.Parameter(randn(3), requires_grad=has_real)
        self.modes = nn.Parameter(torch.randn(3, 2, dtype=torch.complex128) / 2)

    def forward(self, x):
        return network(x, self.gain, self.modes)


def pairs(named, lead=0):
    return torch.cat([(torch.view_as_real(it) if it.is_complex() else it).flatten(lead) for it in named.values()], -1)


@pytest.mark.parametrize("has_real", [True, False])
@pytest.mark.parametrize("name", ["hessian", "ggn", "empirical"])
def test_every_estimator(name, has_real):
    torch.manual_seed(0)
    model, x, y = Net(has_real), randn(9, 3), randn(9, 2)
    chosen = {key: it.detach() for key, it in model.named_parameters() if it.requires_grad}

    def output(flat):
        return network(x, flat[:3] if has_real else model.gain, torch.complex(*flat[-12:].view(3, 2, 2).unbind(-1)))

    def losses(flat):
        return (output(flat) - y).square().mean(1)

    point = pairs(chosen)
    rows, gradients = jacobian(output, point).flatten(0, 1), jacobian(losses, point)
    kind, options, dense = {
        "hessian": (Hessian, {}, hessian(lambda it: losses(it).mean(), point)),
        "ggn": (GGN, {}, rows.T @ rows / 9),
        "empirical": (Fisher, {"empirical": True}, gradients.T @ gradients / 9),
    }[name]
    matrix = kind(model, [(x[:5], y[:5]), (x[5:], y[5:])], "mse", damping=0.5, **options)
    dense = dense + 0.5 * torch.eye(len(point))
    values = torch.linalg.eigvalsh(dense).flip(0)

    top = eigen(matrix, 2, tol=1e-10, start=chosen)
    assert_near(top.eigenvalues, values[:2])
    assert_near(pairs(top.eigenvectors, 1) @ dense, values[:2, None] * pairs(top.eigenvectors, 1))
    assert [it.dtype for it in top.eigenvectors.values()] == [it.dtype for it in chosen.values()]
    fours = {key: torch.full(it.shape, 4.0) for key, it in chosen.items()}
    assert_near(eigen(matrix, preconditioner=fours, tol=1e-10).eigenvalues, values[:1] / 4)
    assert trace(matrix).per_parameter["modes"] == pytest.approx(float(dense[-12:, -12:].trace()))
    assert_near(pairs(diagonal(matrix).diagonal), dense.diag())
    assert float(density(matrix).nodes.max()) == pytest.approx(float(values[0]))
    expected = torch.linalg.solve(dense, point)
    assert_near(pairs(solve(matrix, chosen, tol=1e-11).solution), expected)
    assert_near(pairs(matrix.unflatten(solve(matrix, matrix.flatten(chosen), tol=1e-11).solution)), expected)
    scores = gradients @ torch.linalg.solve(dense, gradients.mean(0))
    assert_near(influence(matrix, (x, y), tol=1e-11).scores, scores)
    assert_near(pairs(matrix.unflatten(matrix @ matrix.flatten(chosen))), dense @ point)
    assert_near(torch.from_numpy(matrix.to_scipy() @ point.numpy()), dense @ point)


def test_the_sampled_fisher_is_symmetric_and_has_a_rank_for_each_sample():
    torch.manual_seed(0)
    dense = torch.from_numpy(Fisher(Net(True), (randn(4, 3), randn(4, 2)), "mse").to_scipy() @ torch.eye(15).numpy())
    assert_near(dense, dense.T)
    assert (torch.linalg.eigvalsh(dense) > 1e-9).sum() == 4
