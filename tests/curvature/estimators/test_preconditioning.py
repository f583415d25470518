import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradserve_curvature import DataError, Hessian, density, solve, trace
from tests.curvature.oracle import assert_close, dense_hessian, mlp, randn


@pytest.fixture
def case():
    model, x, y = mlp(), randn(9, 4), randn(9, 3)
    dense = dense_hessian(F.mse_loss(model(x), y), list(model.parameters()))
    return Hessian(model, (x, y), "mse"), dense, 0.1 + randn(43).square()


def test_trace_and_density_are_of_the_scaled_matrix(case):
    matrix, dense, scales = case
    scaled = (dense / scales.sqrt() / scales.sqrt()[:, None]).cpu()
    assert trace(matrix, preconditioner=scales).trace == pytest.approx(float(scaled.trace()))
    nodes = density(matrix, steps=43, probes=1, preconditioner=scales).nodes
    assert_close(nodes[0, [0, -1]], torch.linalg.eigvalsh(scaled)[[0, -1]], 1e-8)


def test_a_preconditioner_and_a_start_save_products_and_change_no_solution():
    torch.manual_seed(0)
    x = randn(60, 12) * torch.logspace(-2, 2, 12, dtype=torch.float64)
    matrix, dense, b = (
        Hessian(nn.Linear(12, 1, bias=False).double(), (x, randn(60, 1)), "mse"),
        x.T @ x / 30,
        randn(2, 12),
    )
    exact = torch.linalg.solve(dense, b.T).T
    plain, scaled = solve(matrix, b, tol=1e-9), solve(matrix, b, tol=1e-9, preconditioner=dense.diagonal())
    assert scaled.products < 0.6 * plain.products
    assert solve(matrix, b, tol=1e-9, start=exact).products == 2
    for found in (scaled, solve(matrix, b, tol=1e-9, start=1e3 * randn(12), preconditioner=dense.diagonal())):
        assert ((found.solution @ dense - b).norm(dim=1) / b.norm(dim=1)).max() < 1.01e-9
    with pytest.raises(DataError, match="stack of 3"):
        solve(matrix, b, start=randn(3, 12))
