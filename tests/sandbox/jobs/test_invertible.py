"""The kind `invertible` gives what the same model gives in process."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradserve
from gradserve_layers import AdditiveCoupling, Reversible, SplitOff


@pytest.fixture
def client(any_client):
    torch.manual_seed(0)
    return any_client


def coupling(width=2, gain=1):
    halves = [nn.Sequential(nn.Linear(width, 5), nn.Tanh(), nn.Linear(5, width)) for _ in range(2)]
    for half in halves:
        half[2].weight.data *= gain
    return AdditiveCoupling(*halves)


def random_model(choose):
    class Scaled(Reversible):
        def forward(self, x):
            return 2 * super().forward(x)

        def inverse(self, y):
            return super().inverse(y / 2)

    class Flow(nn.Sequential):
        def inverse(self, y):
            return (y - self[0].bias) @ self[0].weight.inverse().T

    def hooked(module):
        module.register_forward_pre_hook(lambda _, args: (args[0].tanh(),))
        module.register_forward_hook(lambda _, args, output: output + args[0])
        module.register_full_backward_hook(lambda _, grads, __: (3 * grads[0],))
        return module

    def build(depth):
        makers = [
            coupling,
            lambda: Reversible(coupling(), coupling(), exact=True),
            lambda: Scaled(coupling(), tol=1e-6),
            lambda: Flow(nn.Linear(4, 4)),
            lambda: hooked(Reversible(coupling())),
        ]
        sequences = [lambda: nn.Sequential(build(depth - 1), build(depth - 1))]
        sequences += [lambda: hooked(sequences[0]())]
        return choose(makers + 3 * sequences if depth else makers)()

    return build(2).double()


def assert_same(result, model, x, output):
    tensors = output if isinstance(output, tuple) else [output]
    weights = dict(model.named_parameters())
    *expected, by_input = torch.autograd.grad(sum(part.sum() for part in tensors), [*weights.values(), x])
    assert_close(result.output, output)
    assert_close(result.grad, dict(zip(weights, expected, strict=True)))
    assert_close(result.input_grad, by_input)


@pytest.mark.parametrize("seed", range(12))
def test_the_job_is_the_model(client, seed):
    model, x = random_model(random.Random(seed).choice), torch.randn(5, 4).double().requires_grad_()
    result = client.invertible(model, x.detach(), loss="sum")
    assert_same(result, model, x, model(x))
    assert result.reconstruction_error < 1e-10


def test_the_inverse_of_a_subclass_is_its_own(client):
    class Shifted(Reversible):
        def inverse(self, y):
            return super().inverse(y.sin())

    model, y = Shifted(coupling()).double(), torch.randn(5, 4).double().requires_grad_()
    assert_same(client.invertible(model, y.detach(), loss="sum", direction="inverse"), model, y, model.inverse(y))


def test_a_nested_network_keeps_its_settings_unless_the_job_gives_others(client):
    blocks, x = [coupling(gain=8) for _ in range(24)], torch.randn(16, 4)
    exact = nn.Sequential(Reversible(*blocks, exact=True))
    assert client.invertible(exact, x, loss="sum").reconstruction_error == 0
    assert client.invertible(exact, x, loss="sum", exact=False, tol=1.0).reconstruction_error > 0
    with pytest.raises(gradserve.NotInvertible, match="tol is 1e-12"):
        client.invertible(nn.Sequential(coupling(), Reversible(coupling(), tol=1e-12)), x, loss="sum")


def test_several_tensors_go_in_and_come_out(client):
    net, x = Reversible(coupling(4), SplitOff(), coupling()).double(), torch.randn(5, 8).double().requires_grad_()
    result = client.invertible(net, x.detach(), objective=lambda net, x: sum(part.sum() for part in net(x)))
    parts = net(x)
    assert_same(result, net, x, parts)
    batch = {"input": (tuple(part.detach() for part in parts),), "target": x.detach()}
    result = client.invertible(net, batch, loss="mse", direction="inverse")
    assert_close(result.output, x)
