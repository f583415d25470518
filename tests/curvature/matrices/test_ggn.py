"""The GGN with the user's own losses and Functions."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

from gradserve_curvature import GGN, ModelError, NotDifferentiableError
from tests.curvature.oracle import assert_close, dense_ggn, mlp, randn, random_vector, split


@dataclass(frozen=True)
class Both:
    features: torch.Tensor
    scores: dict


class Structured(nn.Sequential):
    def forward(self, x):
        features = self[1](self[0](x))
        return Both(features, {"last": (self[2](features),)})


def test_a_loss_of_outputs_that_depend_on_each_other():
    def plain(features, scores, target):
        return ((scores / 2 - target).cosh().sum(1) * features.square().sum(1)).mean()

    def loss(output, target):
        return plain(output.features, output.scores["last"][0].mul_(1), target)

    model, x, y = Structured(*mlp()), randn(7, 4), randn(7, 3)
    output, vector = model(x), random_vector(model)
    joined = torch.cat([output.features, output.scores["last"][0]], 1)
    expected = dense_ggn(joined, lambda it: plain(it[:, :5], it[:, 5:], y), list(model.parameters()))
    ggn = GGN(model, split([5, 2], x, y), loss)
    for _ in range(2):
        assert_close(ggn @ vector, expected @ vector)


def test_pieces_keep_nothing_and_change_nothing():
    model, batch = mlp(), (randn(12, 4), randn(12, 3))
    vector, ggn = random_vector(model), GGN(model, batch, "mse", pieces=3)
    assert_close(ggn @ vector, GGN(model, batch, nn.MSELoss()) @ vector)
    assert ggn.kept_bytes == 0


def test_a_loss_that_cannot_be_told_from_the_model_is_refused():
    model, batch = mlp(), (randn(6, 4), randn(6, 3))
    for options in ({"loss": "model"}, {"objective": lambda model, batch: model(batch[0]).sum()}):
        with pytest.raises(ModelError, match="output apart from its loss"):
            GGN(model, batch, **options)
    decayed = GGN(model, batch, lambda output, _: output.square().mean() + model[0].weight.square().sum())
    with pytest.raises(ModelError, match=r"'0\.weight' other than through"):
        decayed @ random_vector(model)


def doubling(backward):
    members = {"forward": staticmethod(lambda _, x: 2 * x), "backward": staticmethod(backward)}
    return type("Doubling", (torch.autograd.Function,), members)


@pytest.mark.parametrize("in_loss", [False, True])
@pytest.mark.parametrize(
    "backward",
    [
        once_differentiable(lambda _, g: 2 * g),
        lambda _, g: 2 * g.detach(),
        lambda _, g: g.new_tensor(2 * g.cpu().numpy()),
        lambda _, g: g + g.detach(),
    ],
)
def test_a_backward_that_leaves_autograd_is_named(backward, in_loss):
    model, function = mlp(), doubling(backward)
    if not in_loss:
        model[1].register_forward_hook(lambda *call: function.apply(call[2]))
    ggn = GGN(model, (randn(6, 4), randn(6, 3)), lambda it, _: (function.apply(it) if in_loss else it).square().mean())
    with pytest.raises(NotDifferentiableError, match="Doubling"):
        ggn @ random_vector(model)


def test_a_backward_need_only_be_differentiable_in_the_incoming_gradient():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = 1 - x.tanh().square()
            return x.tanh()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.slope

    model, batch = mlp(), (randn(6, 4), randn(6, 3))
    vector = random_vector(model)
    expected = GGN(model, batch, "mse") @ vector
    model[1].forward = Tanh.apply
    assert_close(GGN(model, batch, "mse") @ vector, expected)


def test_the_zero_matrix_of_the_nll_of_other_outputs_comes_with_a_warning():
    model = mlp()
    with pytest.warns(UserWarning, match="its GGN is zero"):
        assert not (GGN(model, (randn(6, 4), torch.randint(3, (6,))), "nll") @ random_vector(model)).any()


def test_nll_of_log_probabilities_has_the_ggn_of_cross_entropy():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    x, vector = torch.randn(5, 3, dtype=torch.float64), torch.randn(31, dtype=torch.float64)
    data = [(x[:3], torch.tensor([0, -100, 2])), (x[3:], torch.tensor([1, 2]))]
    options = {"loss_args": {"weight": [1.0, 2.0, 0.5]}}
    expected = GGN(body, data, "cross_entropy", **options) @ vector
    assert expected.norm() > 0.1
    torch.testing.assert_close(GGN(nn.Sequential(body, nn.LogSoftmax(1)), data, "nll", **options) @ vector, expected)
