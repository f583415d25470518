import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradserve_curvature import GGN, DataLoss, Hessian, ModelError, Resources, ggn_diagonal
from gradserve_curvature.hosting import exact_trace
from tests.curvature.attribution_oracle import COVERED, covered, ggn
from tests.curvature.oracle import assert_close, dense_hessian, flat, mlp, randn, split


@pytest.mark.parametrize("name", COVERED)
def test_it_is_the_dense_matrixs_on_every_layer(name):
    model, x, y = covered(name, 3)
    found = ggn_diagonal(DataLoss(model, split([2, 1], x, y), "cross_entropy"), max_passes=1000)
    assert found.is_exact
    assert flat(found.diagonal).min() >= 0
    assert_close(flat(found.diagonal), ggn(model, x, y).diagonal(), 1e-7)


@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss(reduction="sum"),
        F.huber_loss,
        lambda output, y: (output - y).cumsum(1).square().mean(),
        lambda output, y: (output * y).sum(1).sin().mean(),  # not convex
    ],
)
def test_it_is_exact_for_any_loss_of_each_sample(loss):
    model, x, y = mlp(), randn(6, 4), randn(6, 3)
    found = ggn_diagonal(DataLoss(model, split([4, 2], x, y), loss))
    assert_close(flat(found.diagonal), ggn(model, x, y, loss).diagonal())


def test_with_many_outputs_probes_give_an_estimate_that_is_not_negative():
    model, x, y = mlp(outputs=20), randn(60, 4), torch.randint(20, (60,))
    found, exact = (ggn_diagonal(DataLoss(model, (x, y), "cross_entropy"), max_passes=most) for most in (10, 20))
    assert (found.is_exact, found.passes) == (False, 10)
    assert flat(found.diagonal).min() >= 0
    assert 0 < (flat(found.diagonal) - flat(exact.diagonal)).norm() < 0.15 * flat(exact.diagonal).norm()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_the_hessians_trace_is_exact_only_where_the_output_is_linear_in_each_layer(activation):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), activation(), nn.Linear(5, 3)).double().eval()
    x, y, scales = randn(6, 4), torch.randint(3, (6,)), 1 + randn(53).square()
    of = DataLoss(model, split([4, 2], x, y), "cross_entropy")
    hessian = dense_hessian(F.cross_entropy(model(x), y), list(model.parameters()))
    for kind, dense in [(Hessian, hessian), (GGN, ggn(model, x, y))]:
        found = exact_trace(kind(of), scales, 10, Resources())
        if kind is Hessian and activation is nn.Tanh:
            assert found is None
            continue
        parts = [float(part.sum()) for part in (dense.diagonal() / scales).split([20, 5, 5, 5, 15, 3])]
        assert list(found.result.per_parameter.values()) == pytest.approx(parts, rel=1e-10)
    assert exact_trace(Hessian(of), None, 5, Resources()) is None


@pytest.mark.parametrize("samples", [2, 8, 12, 32, 128])
def test_a_loss_that_pairs_the_halves_of_a_batch_has_no_exact_diagonal(samples):
    def preference(output, _):
        chosen, rejected = output.chunk(2)
        return F.softplus(rejected - chosen).mean()

    with pytest.raises(ModelError, match="compares the samples"):
        ggn_diagonal(DataLoss(mlp(), (randn(samples, 4), randn(samples, 3)), preference))
