"""A replay reads what the first run read, leaves no trace, and is found out when it computes something else."""

import copy
import random
import types
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from gradserve_layers import AdditiveCoupling, InversionError, Reversible, is_invertible
from tests.layers.test_reversible import (
    Lambda,
    assert_same_training,
    close,
    randn,
    seeded_on_one_thread,  # noqa: F401
    smooth,
    stored,
)

either_way = pytest.mark.parametrize("exact", [False, True])


def couplings(half, count=2):
    return [AdditiveCoupling(half(), half()) for _ in range(count)]


def gradients(model):
    return [weight.grad for weight in model.parameters()]


class Reads(nn.Module):
    """`read(self)` shifts the hidden layer, and `gain` scales the last."""

    def __init__(self, read, gain=1.0, bias=0.0):
        super().__init__()
        self.read, self.first, self.last = read, nn.Linear(2, 8), nn.Linear(8, 2)
        self.last.weight.data *= gain
        self.last.bias.data.fill_(bias)

    def forward(self, x):
        return self.last(torch.tanh(self.first(x) + self.read(self)))


class Settings:
    def __init__(self, time):
        self.time = time


def set_in_place(module, time):
    module.held["times"][0] = time


STATE = {
    "number": (lambda m, t: setattr(m, "time", t), lambda m: m.time),
    "added later": (lambda m, t: t and setattr(m, "time", t), lambda m: getattr(m, "time", 0.0)),
    "nested container": (set_in_place, lambda m: m.held["times"][0]),
    "queue": (lambda m, t: m.held["queue"].extend([t, t + 1]), lambda m: m.held["queue"].popleft()),
    "namespace": (lambda m, t: setattr(m.held["space"], "time", t), lambda m: m.held["space"].time),
    "object": (lambda m, t: setattr(m.held["object"], "time", t), lambda m: m.held["object"].time),
    "tensor": (lambda m, t: m.clock.fill_(t), lambda m: m.clock.add_(1).clone()),
    "python's generator": (lambda m, t: None, lambda m: random.random()),
    "numpy's generator": (lambda m, t: None, lambda m: np.random.randn()),
    "own generator": (lambda m, t: None, lambda m: m.held["generator"].random()),
}


@either_way
@pytest.mark.parametrize("kind", STATE)
def test_each_call_is_replayed_with_the_state_that_it_read(kind, exact):
    write, read = STATE[kind]

    def half():
        module = Reads(read, gain=1e-2)
        module.clock = torch.zeros((), dtype=torch.float64)
        module.held = {
            "times": [0.0],
            "queue": deque(),
            "space": types.SimpleNamespace(),
            "object": Settings(0.0),
            "generator": np.random.default_rng(0),
        }
        return module

    net, x = Reversible(*couplings(half), exact=exact).double(), randn(5, 4)
    twin, outcomes = copy.deepcopy(net), []
    for model, forward in ((net, net), (twin, lambda x: stored(twin, x))):
        random.seed(0)
        np.random.seed(0)
        loss, halves = 0, [part for block in model for part in (block.f, block.g)]
        for time in (0.0, 1.0):
            for part in halves:
                write(part, time)
            loss = loss + forward(x).sin().sum()
        loss.backward()
        outcomes.append([gradients(model), [read(part) for part in halves]])
    close(*outcomes)


def test_a_container_among_the_arguments_is_replayed_as_it_was():
    def half():
        return Lambda(lambda x, times: torch.sin(x + times.pop()))

    net, x = Reversible(*couplings(half)), randn(3, 4)
    close(*(torch.autograd.grad(y.sum(), x) for y in (net(x, [1, 2, 3, 4]), stored(net, x, [1, 2, 3, 4]))))


@either_way
@pytest.mark.parametrize(("gain", "bias"), [(1, 0), (1e-6, 0), (0, 0), (0, 1)])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_state_that_cannot_be_replayed_is_found_whatever_hides_it(gain, bias, offset, exact):
    time = 0.0
    hidden = nn.Sequential(nn.LayerNorm(2), Reads(lambda _: time, gain, bias))
    net = Reversible(*couplings(smooth, 1), AdditiveCoupling(smooth(), hidden), exact=exact).double()
    y = net(randn(5, 4, grad=False) + offset)
    time = 0.5
    with pytest.raises(InversionError, match=r"Reversible.* block 1 computed something else") as raised:
        y.sum().backward()
    assert raised.value.details["block"] == "1"
    assert "closure" in raised.value.hint


def test_data_that_only_a_zero_layer_reads_is_checked():
    data, zero = randn(5, 2, grad=False), nn.Linear(2, 2).double()
    nn.init.zeros_(zero.weight)
    y = Reversible(AdditiveCoupling(Lambda(lambda _: zero(data)), nn.Identity()))(randn(5, 4))
    data = data + 1
    with pytest.raises(InversionError, match="block 0"):
        y.sum().backward()


def test_one_wrong_sample_among_many_is_found():
    gains = torch.full((4096, 1), 1e-9, dtype=torch.float64)
    half = Lambda(lambda x: x.detach().sin() * gains)
    y = Reversible(AdditiveCoupling(half, smooth().double()))(randn(4096, 4))
    gains[1234] = 0
    with pytest.raises(InversionError, match="block 0"):
        y.sum().backward()


def test_an_offset_hides_no_drift():
    def half():
        net = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
        net[2].weight.data *= 2
        return net

    net = Reversible(Lambda(lambda x: x - 288, lambda y: y + 288), *couplings(half, 90))
    x = torch.randn(32, 32) + 288
    with pytest.raises(InversionError, match="loses the most"):
        net(x).square().mean().backward()
    assert not is_invertible(net, x)


def test_an_offset_hides_no_wrong_inverse():
    block = Lambda(lambda x: x + 0.5 * torch.tanh(x - 1000), lambda y: y)
    with pytest.raises(InversionError, match="block 0"):
        Reversible(block)((torch.randn(8, 4) + 1000).requires_grad_()).sum().backward()


def test_zero_padding_is_no_cause_for_alarm():
    def half():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8, bias=False))

    net = Reversible(*couplings(half, 3))
    net(F.pad(torch.randn(30, 8), (0, 8))).square().mean().backward()


@either_way
@pytest.mark.parametrize("frozen", [False, True])
def test_weights_frozen_or_unfrozen_before_backward(frozen, exact):
    net, x = Reversible(*couplings(smooth), exact=exact).double(), randn(5, 4)
    expected = torch.autograd.grad(stored(net, x).sin().sum(), x)
    y = net.requires_grad_(not frozen)(x)
    net.requires_grad_(frozen)
    close(torch.autograd.grad(y.sin().sum(), x), expected)
    assert {weight.requires_grad for weight in net.parameters()} == {frozen}


@pytest.mark.parametrize("whole", [False, True])
def test_lazy_layers_with_dropout(whole):
    def half():
        return nn.Sequential(nn.Dropout(0.2), nn.LazyLinear(2), nn.LazyBatchNorm1d(), nn.Dropout(0.3))

    x, outcomes = randn(8, 4), []
    for run in (lambda net: net(x), lambda net: stored(net, x)):
        net = Reversible(*couplings(half)).double()
        if whole:
            net[0].register_forward_hook(lambda *_: None)
        torch.manual_seed(1)
        run(net).sin().sum().backward()
        outcomes.append([gradients(net), net.state_dict(), torch.rand(2)])
    close(*outcomes)


@pytest.mark.parametrize("parametrized", [parametrizations.weight_norm, parametrizations.spectral_norm])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_cached_parametrizations(parametrized, backward_inside):
    x, outcomes = randn(5, 4), []
    for run in (lambda net: net(net(x)), lambda net: stored(net, stored(net, x))):
        torch.manual_seed(0)
        block = AdditiveCoupling(*(nn.Sequential(parametrized(nn.Linear(2, 2)), nn.Tanh()) for _ in range(2)))
        net = Reversible(block, block).double()
        with parametrize.cached():
            loss = run(net).sin().sum()
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        outcomes.append([gradients(net), net.state_dict()])
    close(*outcomes)


def assign(weight, value):
    weight.data = value


def copy_without_grad(weight, value):
    with torch.no_grad():
        weight.copy_(value)


class ActNorm(nn.Module):
    """Starts from the first tensor that it sees, in either direction."""

    def __init__(self, write, flag):
        super().__init__()
        self.scale, self.write = nn.Parameter(torch.ones(4)), write
        if flag == "buffer":
            self.register_buffer("done", torch.tensor(0.0))
        else:
            self.done = 0

    def start(self, scale):
        if not self.done:
            self.write(self.scale, scale.detach())
            self.done += 1
        return self.scale

    def forward(self, x):
        return x * self.start(1 / x.std(0))

    def inverse(self, y):
        return y / self.start(y.std(0))


@pytest.mark.parametrize("write", [assign, copy_without_grad, lambda weight, value: weight.data.copy_(value)])
@pytest.mark.parametrize("flag", ["buffer", "attribute"])
@pytest.mark.parametrize("inverse", [0, 1])
def test_a_layer_that_starts_from_its_data(write, flag, inverse):
    net, x = Reversible(*couplings(smooth, 1), ActNorm(write, flag), *couplings(smooth, 1)).double(), randn(9, 4)
    assert_same_training(net, lambda *directions: directions[inverse](3 * x).sin().sum())


def test_the_backward_pass_changes_no_weight_even_when_it_fails():
    class Shrinks(nn.Linear):
        def forward(self, x):
            self.weight.data.mul_(0.5)
            return super().forward(x)

    net = Reversible(*couplings(lambda: Shrinks(2, 2))).double()
    y = net(randn(3, 4))
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(InversionError):
        y.sum().backward()
    close(net.state_dict(), before, 0)


@either_way
def test_under_autocast_the_streams_are_float32(exact, device):
    net, x = Reversible(*couplings(smooth, 24), exact=exact), torch.randn(16, 4).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        y = net(x)
        close(y, stored(net, x.float()), 1e-6)
    y.square().mean().backward()
    assert net.report.reconstruction_error < 1e-3


def test_a_recurrent_layer_and_notes_on_a_weight():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gain = nn.LSTM(2, 2), nn.Parameter(torch.ones(2))

        def forward(self, x):
            return self.lstm(x)[0] * self.gain * self.gain.multiplier

    net, x = Reversible(*couplings(Recurrent, 1)).double(), randn(5, 4)
    net[0].f.gain.multiplier = net[0].g.gain.multiplier = 0.5
    close(*(torch.autograd.grad(y.sin().sum(), [*net.parameters()]) for y in (net(x), stored(net, x))))


def test_a_small_block_of_torchs_own_layers_is_checked_too():
    net = Reversible(*couplings(smooth)).double()
    for weight in net[1].f[2].parameters():
        weight.data *= 1e-9
    y = net(randn(50, 4))
    net[1].f[0].weight.data.neg_()
    with pytest.raises(InversionError, match="block 1 computed something else"):
        y.sum().backward()
