"""Influence, against a dense solve and gradients taken sample by sample."""

import pytest
import torch
import torch.nn.functional as F

from gradserve_curvature import (
    GGN,
    CurvatureError,
    DataError,
    DataLoss,
    Fisher,
    Hessian,
    influence,
    per_sample_gradient,
)
from tests.curvature.oracle import assert_close, dense_hessian, mlp, randn, split
from tests.curvature.sample_oracle import LAYERS, TWICE_DIFFERENTIABLE, make, quartic, rows, stacked
from tests.curvature.sample_oracle import seeded_on_one_thread as seeded_on_one_thread


def scores(gradients, matrix, damping, query):
    return gradients @ torch.linalg.solve(matrix + damping * torch.eye(len(matrix), dtype=torch.float64), query)


@pytest.mark.parametrize(("name", "pieces"), [*((it, 1) for it in TWICE_DIFFERENTIABLE), ("mse", 2), ("flattened", 2)])
def test_every_loss(name, pieces):
    case = make(name)
    matrix = Fisher(case.model, case.data, empirical=True, damping=0.5, pieces=pieces, **case.options)
    found, g = influence(matrix, case.samples[1], tol=1e-12), case.gradients()
    assert_close(found.scores, scores(g, case.empirical_fisher(), 0.5, g[1]))
    assert found.residual <= 1e-12
    assert found.products == matrix.products


def test_the_hessian():
    model, x, y, query = mlp(), randn(6, 4), torch.randint(3, (6,)), (randn(2, 4), torch.tensor([0, 2]))
    losses = F.cross_entropy(model(x), y, reduction="none")
    hessian = dense_hessian(losses.mean(), list(model.parameters()))
    expected = scores(rows(losses, model), hessian, 2.0, rows([F.cross_entropy(model(query[0]), query[1])], model)[0])
    matrix = Hessian(model, split([4, 2], x, y), "cross_entropy", damping=2.0)
    assert_close(influence(matrix, query, tol=1e-12).scores, expected)


@pytest.mark.parametrize("name", ["batch norm", "layer norm", "deq", "reversible"])
def test_the_ggn_through_layers_with_a_loss_of_ones_own(name):
    model, x, y = LAYERS[name]().double(), randn(3, 4), randn(3, 4)
    errors = model(x) - y
    jacobian, g = rows(errors.flatten(), model), rows(errors.pow(4).mean(1), model)
    ggn = jacobian.T @ (errors.detach().square().reshape(-1, 1) * jacobian)  # 12·error², over 12 entries
    found = influence(GGN(model, (x, y), quartic, damping=5.0), (x, y), tol=1e-12)
    assert_close(found.scores, scores(g, ggn, 5.0, g.mean(0)))


def test_a_wrong_query_is_named():
    matrix = GGN(mlp(), (randn(3, 4), randn(3, 3)), "mse", damping=1.0)
    with pytest.raises(DataError, match="In the query: The target has shape"):
        influence(matrix, (randn(1, 4), randn(1, 2)))


def test_not_converging():
    matrix, query = GGN(mlp(), (randn(9, 4), randn(9, 3)), "mse", damping=1e-3), (randn(1, 4), randn(1, 3))
    with pytest.raises(CurvatureError) as raised:
        influence(matrix, query, max_products=3)
    assert raised.value.code == "not_converged"
    with pytest.warns(RuntimeWarning, match="residual"):
        assert influence(matrix, query, max_products=3, on_unconverged="warn").residual > 1e-4


def test_dropout_keeps_its_masks_in_the_matrix_and_the_scores():
    model = torch.nn.Sequential(mlp(), torch.nn.Dropout(0.3))
    data = split([3, 2], randn(5, 4), randn(5, 3))
    g = stacked(per_sample_gradient(DataLoss(model, data, "mse", seed=4)).params)
    found = influence(Fisher(model, data, "mse", empirical=True, damping=0.5, seed=4), data[0], tol=1e-12)
    assert_close(found.scores, scores(g, g.T @ g / 5, 0.5, g[:3].mean(0)))


def test_scores_are_in_the_data_sets_order_and_the_query_is_one_batch():
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(4, 3).double(), torch.randn(10, 4).double(), torch.randn(10, 3).double()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 4, shuffle=True)
    shuffled, whole = (GGN(model, data, "mse", damping=1.0) for data in (loader, (x, y)))
    torch.testing.assert_close(*(influence(it, (x[:2], y[:2]), tol=1e-10).scores for it in (shuffled, whole)))
    with pytest.raises(DataError, match="several batches"):
        influence(whole, [(x, y), (x, y)])
