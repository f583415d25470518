"""A proof that passes by chance, on one batch or at one scale, lets no wrong gradient through."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradserve_curvature import (
    DataLoss,
    DataOutput,
    Fisher,
    Hessian,
    ModelError,
    Resources,
    ggn_diagonal,
    jacobian,
    laplace,
    per_sample_gradient,
)
from gradserve_curvature.hosting import exact_trace
from tests.curvature.oracle import assert_close, flat, randn


def rows(values, variable):
    return torch.stack([torch.autograd.grad(value, variable, retain_graph=True)[0] for value in values.flatten()])


class Bags(nn.Module):
    """Padding is dropped before its first layer."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2).double()

    def forward(self, x, lengths):
        items = self.layer(x[torch.arange(5, device=x.device) < lengths[:, None]]).tanh()
        return torch.stack([bag.mean(0) for bag in items.split(lengths.tolist())])


class Sorting(Bags):
    def forward(self, x, lengths):
        order = lengths.argsort(stable=True)
        output = self.layer(x[order, 0]).tanh()
        return output.gather(0, order.argsort()[:, None].expand_as(output))


@pytest.mark.parametrize("build", [Bags, Sorting])
def test_a_later_batch_may_give_the_rows_to_other_samples(build):
    model, found = build(), []
    data = [{"x": randn(4, 5, 3), "lengths": torch.tensor(lengths)} for lengths in ([3, 3, 3, 3], [5, 1, 5, 1])]
    jacobian(DataOutput(model, data), found.append, wrt="params")
    for batch, result in zip(data, found, strict=True):
        assert_close(result.derivative["layer.weight"].flatten(0, 1), rows(model(**batch), model.layer.weight))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(4, 3).double()

    def forward(self, x):
        return (x + self.positions(torch.arange(4, device=x.device))).mT


def test_a_first_batch_with_one_labelled_sample_does_not_decide_whose_the_positions_are():
    model, x = Positions(), randn(4, 4, 3)
    labels = torch.tensor([[0, 1, -100, -100], [-100] * 4, [0, 1, 2, 0], [2, 2, 1, 0]])
    found = ggn_diagonal(DataLoss(model, [(x[:2], labels[:2]), (x[2:], labels[2:])], "cross_entropy"))
    p, is_scored = model(x).mT.softmax(2), labels[..., None] >= 0
    assert_close(found.diagonal["positions.weight"], (p * (1 - p) * is_scored).sum(0).detach() / is_scored.sum())


class Gated(nn.Module):
    """Its samples mix in a branch whose gradients are tiny."""

    def __init__(self):
        super().__init__()
        self.stem, self.branch = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x):
        z = self.branch(x)
        return (self.stem(x) + 1e-7 * (z - z.mean((0, 1))).tanh()).mean(1)


def test_a_small_gradient_beside_large_ones_is_proven_too():
    model, x, y = Gated(), torch.randn(6, 5, 3), torch.randint(2, (6,))
    found = per_sample_gradient(DataLoss(model, (x, y), "cross_entropy")).params["branch.weight"]
    expected = rows(F.cross_entropy(model(x), y, reduction="none"), model.branch.weight).cpu()
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_a_gradient_that_is_all_rounding_is_not_refused():
    """The norm takes away what the first bias adds."""
    body = nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 3), nn.AdaptiveAvgPool2d(1)
    model, x, y = nn.Sequential(*body, nn.Flatten()), 100 + 50 * torch.randn(4, 3, 32, 32), torch.randint(2, (4,))
    diagonal = ggn_diagonal(DataLoss(model, (x, y), "cross_entropy")).diagonal
    assert diagonal["0.bias"].max() < 1e-8 * diagonal["3.bias"].max()


def headless():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2, bias=False)).double()
    nn.init.zeros_(model[2].weight)
    return model, (randn(6, 3), torch.tensor([0, 0, 0, 0, 1, 1]))


def test_equal_losses_do_not_hide_unequal_weights():
    (model, batch), weights = headless(), torch.tensor([1.0, 9.0]).double()
    fisher = Fisher(model, batch, lambda output, y: F.cross_entropy(output, y, weights), empirical=True)
    with pytest.raises(ModelError, match="each sample's weight"):
        fisher @ flat(model.parameters()).detach()


def test_equal_losses_do_not_hide_samples_that_mix():
    def centred(model, batch):
        features = model[:2](batch[0])
        return F.cross_entropy(model[2](features - features.mean(0)), batch[1])

    model, (x, y) = headless()
    with pytest.raises(ModelError, match="mixes samples"):
        per_sample_gradient(DataLoss(model, (x, y), objective=centred))
    plain = per_sample_gradient(DataLoss(model, (x, y), objective=lambda net, b: F.cross_entropy(net(b[0]), b[1])))
    assert_close(plain.params["2.weight"], rows(F.cross_entropy(model(x), y, reduction="none"), model[2].weight).cpu())


@pytest.mark.cpu_only("it is about the CPU's autocast")
def test_under_autocast_a_light_term_that_compares_samples_is_seen():
    def loss(output, target):
        return F.mse_loss(output[:, :2].float(), target.float()) + 0.03 * output[:, 2:].float().var(0).mean()

    with pytest.raises(ModelError, match="compares the samples"):
        ggn_diagonal(DataLoss(nn.Linear(3, 4), (torch.randn(6, 3), torch.randn(6, 2)), loss, autocast=torch.float16))


@pytest.mark.cpu_only("it is about the CPU's autocast")
def test_each_samples_own_loss_runs_under_the_jobs_autocast():
    model, x, y, weights = nn.Linear(3, 2), torch.randn(6, 3), torch.randint(2, (6,)), torch.tensor([1.0, 9.0])

    def loss(output, target):
        return F.cross_entropy(output, target, weights, reduction="sum")

    found = per_sample_gradient(DataLoss(model, (x, y), loss, reduction="sum", autocast=torch.bfloat16)).losses
    torch.testing.assert_close(found, F.cross_entropy(model(x), y, weights, reduction="none"), rtol=0.05, atol=0.02)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.2).double())

    def forward(self, output, target):
        return F.cross_entropy(output / self.temperature, target)


def test_a_matrix_with_the_losss_own_parameters_has_no_exact_trace():
    model, batch = nn.Linear(3, 2).double(), (randn(6, 3), torch.randint(2, (6,)))
    assert exact_trace(Hessian(model, batch, Tempered(), loss_params=True), None, 100, Resources()) is None
    assert exact_trace(Hessian(model, batch, Tempered()), None, 100, Resources()) is not None


def test_laplace_predicts_through_the_wrapper_that_it_was_fitted_through():
    model, x, y = nn.Linear(3, 2).double(), randn(6, 3), randn(6, 2)
    wrapper = nn.Sequential(nn.Tanh(), model)
    found = laplace(DataLoss(model, (x, y), "mse", through=wrapper), structure="full", inputs=x, prior_precision=1.0)
    assert_close(found.mean, wrapper(x).detach().cpu())
