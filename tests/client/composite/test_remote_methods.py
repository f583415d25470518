"""A remote module's methods, against the same model in this process."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradserve
from gradserve_layers import AdditiveCoupling, Reversible

SEEN = []


class Autoencoder(nn.Module):
    """It has no `forward`."""

    width = 2

    def __init__(self):
        super().__init__()
        self.down, self.norm, self.up = nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Linear(2, 4)

    def encode(self, x, *, gain=1.0):
        code = self.norm(self.down(x)).tanh() * gain
        self.sparsity = code.abs().mean()
        return code

    def decode(self, code):
        SEEN.append(len(code))
        return self.up(code)

    @torch.no_grad()
    def shrink(self):
        self.up.weight.mul_(0.5)

    def fail(self):
        raise ValueError("no such luck")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_methods_give_the_same_values_gradients_and_state(client):
    start, batch = Autoencoder().double(), torch.randn(5, 4).double()

    def step(wrap):
        SEEN.clear()
        model, x = copy.deepcopy(start), batch.clone().requires_grad_()
        called = wrap(model)
        assert called.shrink() is None
        loss = (called.decode(called.encode(x, gain=2.0)) - x).square().sum() + model.sparsity
        loss.backward()
        return loss, x.grad, [it.grad for it in model.parameters()], model.state_dict(), list(SEEN)

    assert_close(step(client.remote), step(lambda model: model))


def test_the_inverse_of_a_flow_to_the_second_order(client):
    flow = Reversible(AdditiveCoupling(nn.Tanh(), nn.Linear(2, 2))).double()
    y = torch.randn(3, 4).double().requires_grad_()

    def derivatives(flow):
        x, logdet = flow.inverse(y, logdet=True)
        (slope,) = torch.autograd.grad(x.sin().sum(), y, create_graph=True)
        return x, logdet, slope, torch.autograd.grad(slope.square().sum(), [y, *flow.parameters()])

    assert_close(derivatives(client.remote(flow)), derivatives(flow))


def test_only_public_methods_are_reached_and_they_fail_on_the_worker(client):
    remote = client.remote(Autoencoder())
    assert not any(hasattr(remote, name) for name in ("inverse", "width", "_encode"))
    with pytest.raises(gradserve.ModelError, match="no such luck"):
        remote.fail()
    code = torch.randn(3, 2)
    assert_close(pickle.loads(pickle.dumps(remote.decode))(code), remote.up(code))
