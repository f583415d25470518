"""Under the rules, a whole model computes and shows what it does without them."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from gradserve_curvature._autograd.graphs import custom_nodes
from gradserve_curvature._rules import SecondOrderRules
from gradserve_layers import DEQ, AdditiveCoupling, Reversible


class Net(nn.Module):
    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)
        self.stem, self.head = block(), block()

    def forward(self, x):
        return self.head(self.run(self.stem(x), *self.layers))


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, z, x):
        return torch.tanh(0.3 * self.conv(z).relu() + x)


class ViewsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g.view(-1).view(g.shape)


def block(width=4, **options):
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1, **options), nn.BatchNorm2d(width), nn.ReLU(inplace=True))


def smooth(width):
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GELU())


def in_place(x, layer):
    y = layer(x)
    y += x
    assert F.relu(y, inplace=True) is y
    scores = 2 * y
    weights = scores.softmax(1) + scores.tanh()
    scores += 1
    return weights + scores


def hooked(x, layer):
    x.register_hook(lambda g: 1 * g.view(-1).view(g.shape))
    return layer(x)


def penalised(x, layer):
    y = layer(x)
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return y + slope.view(-1).square().mean()


def attend(x, layer):
    return layer(x.flatten(2).mT, nn.Transformer.generate_square_subsequent_mask(16, x.device, x.dtype)).mT.reshape(
        x.shape
    )


MODELS = {
    "residual": lambda: Net(lambda x, f: F.max_pool2d(F.relu(f(x) + x), 2), block(groups=2)),
    "padding_modes": lambda: Net(
        lambda x, f, g: g(f(x)), block(padding_mode="reflect"), block(padding_mode="circular")
    ),
    "view": lambda: Net(lambda x, f: f(x).view(-1).view(x.shape), block()),
    "in_place": lambda: Net(in_place, nn.Conv2d(4, 4, 1)),
    "shared": lambda: Net(lambda x, f: f(f(x)), smooth(4)),
    "hook": lambda: Net(hooked, block()),
    "custom_function": lambda: Net(lambda x, f: f(ViewsItsGradient.apply(x) + x), block()),
    "gradient_penalty": lambda: Net(penalised, smooth(4)),
    "checkpoint": lambda: Net(lambda x, f: checkpoint(f, x, use_reentrant=False), block()),
    "deq": lambda: Net(lambda x, f: f(x), DEQ(Cell(), tol=1e-14, max_iter=200)),
    "reversible": lambda: Net(lambda x, f: f(x), Reversible(AdditiveCoupling(smooth(2), smooth(2)))),
    "transformer": lambda: Net(attend, nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True)),
}


def observed(model, x, rules):
    parameters = list(model.parameters())
    with sdpa_kernel(SDPBackend.MATH), rules:
        loss = model(x).sin().sum()
    gradients = torch.autograd.grad(loss, parameters, create_graph=True)
    products = [
        torch.autograd.grad(gradients, parameters, [f(it.detach()) for it in parameters], retain_graph=True)
        for f in (torch.cos, torch.sin)
    ]
    return loss, gradients, products, list(model.buffers())


def assert_same_under_rules(model):
    model, x = model.double(), torch.randn(3, 4, 4, 4, dtype=torch.float64)
    expected = observed(copy.deepcopy(model), x, nullcontext())
    torch.testing.assert_close(observed(model, x, SecondOrderRules()), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_products_and_statistics_are_unchanged(name, training):
    torch.manual_seed(0)
    assert_same_under_rules(MODELS[name]().train(training))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "run",
    [
        lambda net, x: net.bfloat16()(x.bfloat16()),
        lambda net, x: torch.autocast(x.device.type, torch.bfloat16)(net)(x),
        lambda net, x: net(x.as_subclass(Tagged)),
        lambda net, x: net(x[:0]),
        lambda net, x: torch.no_grad()(net)(x),
        lambda net, x: torch.func.vmap(net)(x[None]),
    ],
    ids=["bfloat16", "autocast", "subclass", "empty", "no_grad", "vmap"],
)
def test_what_no_rule_covers_is_left_to_torch(run):
    torch.manual_seed(0)
    with SecondOrderRules():
        y = run(smooth(4), torch.randn(2, 4, 3, 3))
    assert not custom_nodes(y)


def test_a_wrong_shape_gets_the_error_of_torch():
    with SecondOrderRules(), pytest.raises(RuntimeError, match="to have 4 channels"):
        block()(torch.zeros(1, 3, 4, 4))
