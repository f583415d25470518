"""The products that go to oneDNN on AMD's processors. Here they are sent there on any."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradserve_curvature import Hessian
from gradserve_curvature._rules import matrix_products

pytestmark = pytest.mark.cpu_only("oneDNN is for the CPU")


@pytest.fixture
def weights_seen(monkeypatch):
    seen, kernel = [], matrix_products.onednn_linear
    monkeypatch.setattr(matrix_products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(matrix_products, "LEAST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matrix_products, "onednn_linear", lambda x, weight: seen.append(weight) or kernel(x, weight))
    return seen


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(3, 40, 1), nn.Tanh(), nn.Conv2d(40, 36, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(576, 3))
    )


def on_tokens():
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1, bias=False), nn.Flatten(), nn.Linear(12, 3))


@pytest.mark.parametrize("build", [convolutions, on_tokens])
def test_a_hessians_product_is_that_of_plain_autograd_in_float64(build, weights_seen):
    torch.manual_seed(0)
    model, x, y = build(), torch.randn(5, 3, 4, 4), torch.randint(3, (5,))
    vector = [torch.randn_like(parameter) for parameter in model.parameters()]
    found = Hessian(model, (x, y), "cross_entropy") @ vector

    wide = copy.deepcopy(model).double()
    gradient = torch.autograd.grad(F.cross_entropy(wide(x.double()), y), wide.parameters(), create_graph=True)
    expected = torch.autograd.grad(gradient, wide.parameters(), [part.double() for part in vector])
    assert weights_seen
    torch.testing.assert_close(list(found), [part.float() for part in expected], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("b", [torch.arange(24.0).view(4, 6)[:, ::2], torch.arange(3.0).expand(4, 3)])
def test_strides_on_which_it_is_slow_stay_with_torch(b, weights_seen):
    with torch.no_grad():
        assert matrix_products.times(torch.eye(4), b).equal(b)
    assert weights_seen == []


def test_a_product_that_needs_a_graph_has_one(weights_seen):
    a = torch.ones(2, 4, requires_grad=True)
    matrix_products.times(a, torch.ones(4, 3)).sum().backward()
    assert a.grad.eq(3).all()
