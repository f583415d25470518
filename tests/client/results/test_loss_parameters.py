"""The parameters that a loss holds itself get their gradients."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

X, Y = torch.linspace(-1, 1, 32).view(8, 4).cos(), torch.arange(8) % 3
BATCHES = [(X[:5], Y[:5]), (X[5:], Y[5:])]


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, output, target):
        return F.cross_entropy(output / self.temperature, target)


def tempered(output, target, temperature):
    return F.cross_entropy(output / temperature, target)


def held_by(form):
    module, plain = Tempered(), torch.tensor(1.5, requires_grad=True)
    return {
        "a module": (module, module.temperature, "loss.temperature"),
        "a method": (module.forward, module.temperature, "loss.temperature"),
        "a closure": (lambda output, target: module(output, target), module.temperature, "loss.module.temperature"),
        "a partial": (partial(tempered, temperature=plain), plain, "loss.temperature"),
    }[form]


@pytest.mark.parametrize("form", ["a module", "a method", "a closure", "a partial"])
@pytest.mark.parametrize("spread", [None, 2])
def test_it_is_found_and_applied(client, form, spread):
    model, (loss, temperature, name) = nn.Linear(4, 3), held_by(form)
    expected = torch.autograd.grad(loss(model(X), Y), [*model.parameters(), temperature])
    result = client.grad(model, BATCHES, loss=loss, spread=spread)
    assert list(result.grad) == result.parameters == ["weight", "bias", name]
    with pytest.warns(UserWarning, match="not applied"):
        result.apply(model)
    result.apply(model, loss=loss)
    torch.testing.assert_close((model.weight.grad, model.bias.grad, temperature.grad), expected)


def test_a_frozen_model_is_calibrated_and_curvature_takes_it_only_by_name(client):
    model, loss = nn.Linear(4, 3), Tempered()
    assert list(client.hvp(model, BATCHES, loss=loss, vector=torch.ones(15), params="*").hvp) == ["weight", "bias"]
    assert client.operator(model, BATCHES, loss=loss).shape == (15, 15)
    (slope,) = torch.autograd.grad(loss(model(X), Y), loss.temperature, create_graph=True)
    product = client.hvp(model, BATCHES, loss=loss, vector=torch.ones(1), params="loss.*").hvp
    torch.testing.assert_close(product, {"loss.temperature": torch.autograd.grad(slope, loss.temperature)[0]})
    torch.testing.assert_close(
        client.grad(model.requires_grad_(False), BATCHES, loss=loss).grad, {"loss.temperature": slope.detach()}
    )


@pytest.mark.parametrize("per_sample", [False, True])
def test_a_teacher_that_is_only_read_is_left_out(client, per_sample):
    model = nn.Linear(4, 3)
    teacher = copy.deepcopy(model)

    def distilled(student, batch):
        return F.mse_loss(student(batch[0]), 2 * teacher(batch[0]).detach())

    result = client.grad(model, BATCHES, objective=distilled, per_sample=per_sample)
    assert (list(result.grad), result.warnings) == (["weight", "bias"], [])
