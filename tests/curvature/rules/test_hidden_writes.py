"""A model that writes to an activation through `.data`, as binarised networks do, has autograd's curvature."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradserve_curvature import DataOutput, Hessian, jvp
from gradserve_curvature._rules import Tuning
from tests.curvature.oracle import assert_close, dense_hessian, flat, randn, random_vector, split


def assigned(h):
    h = h.relu()
    h.data = (h.data > 0).to(h.dtype)
    return h


def pooled(h):
    return F.max_pool2d(assigned(h), 2)


def clamped(h):
    h = h.relu()
    h.data.view(-1).clamp_(max=0.5)
    return h


def rounded(h):
    h = h.sigmoid()
    h.data.round_()
    return h


class Quantised(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.activation, self.second = nn.Conv2d(1, 2, 2), activation, nn.Conv2d(2, 2, 2)

    def forward(self, x):
        return self.second(self.activation(self.first(x))).mean((2, 3))


@pytest.mark.parametrize("memory_budget", [None, 0])
@pytest.mark.parametrize("activation", [assigned, pooled, clamped, rounded])
def test_a_product_is_autograds(activation, memory_budget):
    model, x, y = Quantised(activation).double(), randn(6, 1, 5, 5), randn(6, 2)
    loss, vector = F.mse_loss(model(x), y), random_vector(model)
    expected = dense_hessian(loss, list(model.parameters())) @ vector
    hessian = Hessian(model, split(3, x, y), "mse", memory_budget=memory_budget)
    for _ in range(2):
        assert_close(hessian @ vector, expected)
    assert hessian.loss == pytest.approx(loss.item())


def test_a_jvp_is_autograds():
    model, x = Quantised(pooled).double(), randn(3, 1, 5, 5)
    output, vector = model(x), random_vector(model)
    rows = [flat(torch.autograd.grad(entry, model.parameters(), retain_graph=True)) for entry in output.flatten()]
    batches = []
    jvp(DataOutput(model, x), batches.append, vector)
    (found,) = batches
    assert_close(found.output, output.detach())
    assert_close(found.derivative.flatten(), torch.stack(rows) @ vector)


def test_reading_data_leaves_the_rules_on():
    tuning, layer = Tuning(also=("linear",)), nn.Linear(2, 2)
    for _ in range(2):
        with tuning():
            output = layer(torch.ones(1, 2))
            output.data.argmax()
        assert output.grad_fn.name() != layer(torch.ones(1, 2)).grad_fn.name()
