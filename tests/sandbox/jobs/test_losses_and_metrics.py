"""Summed losses, each sample's loss, and an objective's metrics, through the real service."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradserve
from tests.curvature.oracle import dense_hessian, flat, mlp, plain_gradient, randn, split


@pytest.fixture(scope="module")
def case():
    model, x, y = mlp(), randn(7, 4), torch.randint(3, (7,))
    return model, split([5, 2], x, y), x, y


def test_a_named_loss_may_be_summed(client, case):
    model, data, x, y = case
    summed = client.grad(model, data, loss="cross_entropy", reduction="sum")
    assert_close(flat(summed.grad), plain_gradient(model, lambda: F.cross_entropy(model(x), y, reduction="sum")))
    assert summed.loss_weight is None
    hessian = dense_hessian(F.cross_entropy(model(x), y, reduction="sum"), list(model.parameters()))
    assert client.trace(model, data, loss=F.cross_entropy, reduction="sum").trace == pytest.approx(
        float(hessian.trace())
    )


def test_per_sample_gives_the_losses_too(client, case):
    model, data, x, y = case
    found = client.grad(model, data, loss="cross_entropy", per_sample=True)
    assert_close(found.losses, F.cross_entropy(model(x), y, reduction="none").detach())


def with_metrics(model, batch):
    output = model(batch[0])
    return F.cross_entropy(output, batch[1]), {"accuracy": (output.argmax(1) == batch[1]).double().mean(), "two": 2}


@pytest.mark.parametrize(("kind", "fields"), [("grad", {}), ("grad", {"spread": 2}), ("eigen", {})])
def test_metrics_are_those_of_all_the_samples(client, case, kind, fields):
    model, data, x, y = case
    loss, metrics = with_metrics(model, (x, y))
    found = client.run(kind, model, data, objective=with_metrics, **fields)
    assert found.loss == pytest.approx(loss.item())
    assert found.metrics == pytest.approx({"accuracy": metrics["accuracy"].item(), "two": 2})


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (lambda x: x, "second item is"),
        (lambda x: {"rows": x}, "metric 'rows' is"),
        (lambda x: {f"of {len(x)}": 1}, "for some batches and not for others"),
    ],
)
def test_metrics_that_cannot_be_combined_are_refused(client, case, second, words):
    with pytest.raises(gradserve.InvalidModel, match=words):
        client.grad(*case[:2], objective=lambda model, batch: (model(batch[0]).mean(), second(batch[0])))


def test_apply_can_accumulate_and_params_sees_through_compile(client):
    model, x = nn.Sequential(nn.Linear(2, 1)), torch.ones(3, 2)
    result = client.grad(torch.compile(model), x, loss="sum", params="0.bias")
    for expected, accumulate in [(3, True), (6, True), (3, False)]:
        result.apply(model, accumulate=accumulate)
        assert (model[0].bias.grad.item(), model[0].weight.grad) == (expected, None)
