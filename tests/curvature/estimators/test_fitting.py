"""With too little memory for its usual method, an estimator takes another."""

import pytest
import torch
from torch import nn

from gradserve_curvature import GGN, Hessian, density, diagonal, eigen, solve, trace
from gradserve_curvature.hosting import Spill
from tests.curvature.oracle import assert_near, randn


@pytest.fixture
def matrix():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    return Hessian(model, (randn(20, 4), randn(20, 3)), "mse", damping=1.0)


@pytest.fixture
def spill(tmp_path):
    return Spill(tmp_path, 2**20)


def test_a_basis_on_disk_gives_the_same_pairs(matrix, spill):
    found, dense = eigen(matrix, 2, tol=1e-9, memory_budget=0, spill=spill), matrix @ torch.eye(matrix.size).double()
    assert_near(found.eigenvalues, torch.linalg.eigvalsh(dense).flip(0)[:2])
    vectors = matrix.flatten(found.eigenvectors)
    assert_near(vectors @ dense, found.eigenvalues.to(vectors)[:, None] * vectors)


def test_a_sketch_on_disk_gives_the_same_estimates(matrix, spill):
    little = {"max_products": 10, "memory_budget": 2000, "spill": spill}
    assert trace(matrix, **little).method == "sketch"
    assert trace(matrix, **little).per_parameter == pytest.approx(trace(matrix, max_products=10).per_parameter)
    torch.testing.assert_close(diagonal(matrix, **little).diagonal, diagonal(matrix, max_products=10).diagonal)


def test_fewer_at_a_time_changes_nothing(matrix):
    vectors = randn(3, matrix.size)
    assert_near(solve(matrix, vectors, memory_budget=0).solution, solve(matrix, vectors).solution)
    assert_near(density(matrix, steps=5, memory_budget=0).nodes, density(matrix, steps=5).nodes)


@pytest.mark.cpu_only("it is about statistics")
@pytest.mark.parametrize(("method", "memory_budget"), [("sketch", None), ("probes", 0)])
def test_each_parameters_error_bar_is_honest(matrix, method, memory_budget):
    truth = matrix.unflatten((matrix @ torch.eye(matrix.size).double()).diagonal())
    results = [trace(matrix, max_products=20, memory_budget=memory_budget, seed=seed) for seed in range(60)]
    assert {result.method for result in results} == {method}
    for name, part in truth.items():
        misses = torch.tensor([result.per_parameter[name] - float(part.sum()) for result in results])
        claimed = torch.tensor([result.per_parameter_std_error[name] for result in results])
        assert 0.7 < misses.square().mean().sqrt() / claimed.square().mean().sqrt() < 1.35, name
    misses = torch.tensor(
        [(result.trace - float(sum(map(torch.sum, truth.values())))) / result.std_error for result in results]
    )
    assert 0.6 < misses.square().mean().sqrt() < 1.5


def test_plain_probes_give_a_diagonal_matrix_exactly():
    matrix = GGN(nn.Linear(12, 1, bias=False), (torch.arange(12.0).diag(), torch.zeros(12, 1)), "mse")
    found = diagonal(matrix, max_products=4, memory_budget=0)
    assert found.method == "probes"
    torch.testing.assert_close(found.diagonal["weight"][0], torch.arange(12.0) ** 2 / 6)


def test_frozen_weights_are_watched_without_a_copy():
    model = nn.Sequential(nn.Linear(2, 200), nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 1))
    matrix = Hessian(model, (torch.randn(1, 2), torch.randn(1, 1)), "mse", params="0.bias")
    before = matrix @ torch.ones(200)
    assert 0 < matrix.kept_bytes < model[1].weight.nbytes / 2
    model[1].weight.data[[0, 1]] = model[1].weight.data[[1, 0]]
    after = matrix @ torch.ones(200)
    assert not torch.equal(after, before)
    torch.testing.assert_close(after, Hessian(matrix.of) @ torch.ones(200))
