"""What a pass leaves in a model is the same after a remote call as after a local one, or cannot be read."""

import copy
import gc
import os
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradserve
from gradserve_layers import DEQ, AdditiveCoupling, InputError, Reversible


class Stashing(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gain, self.recurrent = nn.Linear(3, 3), nn.Parameter(torch.ones(3)), nn.GRU(3, 3)
        self.register_buffer("balance", torch.zeros(()))
        self.calls, self.history, self.total, self.is_ready, self.seen = 0, [], torch.zeros(3), False, {}

    def forward(self, x):
        self.is_ready = True
        y = self.recurrent(self.fc(x * self.gain))[0]
        self.calls += 1
        self.auxiliary, self.balance = y.square().mean() * self.calls, y.abs().mean()
        self.history.append({"worst": y.detach().max() * torch.nan, "array": y.detach().numpy()})
        self.total += y.detach().sum(0)
        y.register_hook(lambda gradient: self.seen.update(gradient=gradient))
        return y


def test_training_with_what_forward_and_backward_stash(client):
    torch.manual_seed(0)
    start, batches = Stashing(), torch.randn(2, 5, 3)

    def train(wrap):
        model, features = copy.deepcopy(start), {}
        model.fc.register_forward_hook(lambda module, args, output: features.update({module: output}))
        for x in batches:
            output = wrap(model)(x)
            (output.sin().sum() + model.auxiliary + model.balance + features[model.fc].cos().sum()).backward()
        state = model.calls, model.is_ready, model.history, model.total, model.seen
        return state, model.state_dict(), [it.grad for it in model.parameters()]

    assert_close(train(client.remote), train(lambda model: model), equal_nan=True)


def test_an_older_calls_graph_is_freed(client):
    model, graphs = Stashing(), []
    for x in torch.randn(3, 5, 3):
        client.remote(model)(x)
        graphs.append(weakref.ref(model.auxiliary.grad_fn.call))
    gc.collect()
    assert graphs[0]() is None


class Cell(nn.Linear):
    def forward(self, z, x):
        return torch.tanh(super().forward(z) / 2 + x)


def test_a_deq_has_the_report_of_the_remote_call_and_no_older_penalty(client):
    deq, x = DEQ(Cell(4, 4)), torch.randn(3, 4)
    client.remote(deq)(x)
    with pytest.raises(InputError, match="no recorded call"):
        deq.jacobian_penalty()
    deq(x).sum().backward()
    expected = deq.report
    deq(x * 100)
    output = client.remote(deq)(x)
    assert (deq.report.forward.evaluations, deq.report.backward) == (expected.forward.evaluations, None)
    with pytest.raises(gradserve.RequestError, match=r"set by a remote call.*jacobian_penalty"):
        deq.jacobian_penalty()
    output.sum().backward()
    assert deq.report.backward.evaluations == expected.backward.evaluations
    deq(x)
    assert deq.jacobian_penalty() > 0


def test_a_reversible_has_the_report_of_the_remote_backward_pass(client):
    net = Reversible(AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2)), tol=0.5)
    net(torch.randn(3, 4)).sum().backward()
    net.tol = 0.25
    client.remote(net)(torch.randn(3, 4)).sum().backward()
    assert net.report.tol == 0.25


class Clipping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def test_a_write_through_data_comes_home(client):
    model = Clipping(2, 2)
    nn.init.ones_(model.weight)
    client.remote(model)(torch.ones(2))
    assert_close(model.weight.data, torch.full((2, 2), 0.1))


class Tempered(nn.Linear):
    def forward(self, x):
        return super().forward(x) / float(os.environ.get("TEMPERATURE", 1))


def test_a_listed_variable_reaches_both_passes(client, monkeypatch):
    monkeypatch.setenv("TEMPERATURE", "4")
    model = Tempered(2, 1)
    client.remote(model, env=["TEMPERATURE"])(torch.ones(2)).sum().backward()
    assert model.bias.grad.item() == 0.25


class Growing(nn.Module):
    def forward(self, x):
        self.fc = nn.Linear(len(x), 1)
        return self.fc(x)


def test_a_parameter_that_forward_makes_is_refused(client):
    with pytest.raises(gradserve.InvalidModel, match=r"new parameter, fc\.weight"):
        client.remote(Growing())(torch.ones(2))
