"""A convolution with its eval-mode BatchNorm folded in has the derivatives of the two."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradserve_curvature import GGN, Hessian
from gradserve_curvature._rules import SecondOrderRules, batch_norm


def plainly(net, image):
    return net.norm(image)


def reads_the_image_too(net, image):
    return net.norm(image) * image


def hooks_it_before(net, image):
    image.register_hook(lambda g: None if g is None else 2 * g)
    return net.norm(image)


def hooks_it_afterwards(net, image):
    y = net.norm(image)
    image.register_hook(lambda g: None if g is None else 2 * g)
    return y


def hooks_its_node(net, image):
    y = net.norm(image)
    image.grad_fn.register_prehook(lambda given: tuple(None if g is None else 2 * g for g in given))
    return y


def differentiates_by_it(net, image):
    y = net.norm(image)
    return y + torch.autograd.grad(y.sin().sum(), image, create_graph=True)[0]


def rounds_it_unseen(net, image):
    image.data.round_()
    return net.norm(image)


def overwrites_the_output(net, image):
    return net.norm(image).mul_(2).relu_()


class Net(nn.Module):
    def __init__(self, after, **options):
        super().__init__()
        self.after, self.stem = after, nn.Conv2d(2, 4, 1)
        self.conv, self.norm = nn.Conv2d(4, 4, **{"kernel_size": 3} | options), nn.BatchNorm2d(4)
        for tensor in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(tensor, 0.5, 2)
        self.double().eval()

    def forward(self, x):
        return self.after(self, self.conv(self.stem(x).tanh())).tanh().mean((2, 3))


def batch():
    return torch.randn(8, 2, 8, 8, dtype=torch.float64), torch.randint(4, (8,))


def assert_as_untuned(net, matrix=Hessian, **options):
    data = batch()
    tuned, plain = (matrix(net, data, "cross_entropy", tuned=it, **options) for it in (True, False))
    vectors = torch.randn(2, tuned.size, dtype=torch.float64)
    assert_close(tuned @ vectors, plain @ vectors, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "after",
    [
        *(plainly, reads_the_image_too, hooks_it_before, hooks_it_afterwards, hooks_its_node),
        *(differentiates_by_it, rounds_it_unseen, overwrites_the_output),
    ],
)
def test_whatever_the_model_does_with_the_convolutions_output(after):
    assert_as_untuned(Net(after))


@pytest.mark.parametrize("matrix", [Hessian, GGN])
@pytest.mark.parametrize("params", [None, "norm.*", "conv.weight", "stem.*"])
@pytest.mark.parametrize("options", [{"bias": False}, {"kernel_size": 1, "stride": 2}, {"groups": 2, "padding": 1}])
def test_every_form_of_the_two(matrix, params, options):
    assert_as_untuned(Net(plainly, **options), matrix, params=params)


@pytest.mark.parametrize(("after", "passes"), [(plainly, 0), (hooks_it_afterwards, 1)])
def test_the_norm_makes_no_pass_of_its_own_unless_the_graph_is_touched(after, passes, monkeypatch):
    calls, kernel = [], batch_norm._kernel
    monkeypatch.setattr(batch_norm, "_kernel", lambda *args, **kwargs: calls.append(1) or kernel(*args, **kwargs))
    net, (x, _) = Net(after), batch()
    with SecondOrderRules():
        output = net(x)
    output.sum().backward()
    assert len(calls) == passes
