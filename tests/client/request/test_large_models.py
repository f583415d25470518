"""Large weights go up once, and a change to them is never missed."""

import copy
import io
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gradserve
from benchmarks.relay import Relay
from gradserve._request.shards import ALONE_FROM_BYTES, GROUP_BYTES, cut
from gradserve._transport import progress as _meters

WIDTH = 512
LAYER_BYTES = 4 * WIDTH * WIDTH


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.fixture
def model():
    torch.seed()  # weights that the shared service has never seen
    return nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


@pytest.fixture
def sent(client):
    """Runs a job, checks it against autograd, and gives the bytes that went up."""
    x = torch.randn(3, WIDTH)

    def run(model):
        grad = counted.grad(model, x, loss="sum").grad
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        expected = torch.autograd.grad(model(x).sum(), list(trained.values()))
        torch.testing.assert_close(grad, dict(zip(trained, expected, strict=True)))
        return relay.take()

    with Relay(client.url) as relay, gradserve.Client(relay.url) as counted:
        yield run


def test_unchanged_weights_go_up_once(model, sent):
    assert sent(model) > 6 * LAYER_BYTES
    assert sent(model) < LAYER_BYTES / 20
    assert sent(copy.deepcopy(model)) < LAYER_BYTES / 20


def test_a_change_that_leaves_no_trace_but_its_bytes_is_sent(model, sent):
    sent(model)
    weight = model[4].weight
    version = weight._version
    for change in (lambda: weight.data.mul_(2), lambda: weight.detach().numpy().__setitem__((7, 9), 5.0)):
        change()
        assert weight._version == version
        assert LAYER_BYTES < sent(model) < 1.1 * LAYER_BYTES


def test_adding_and_training_an_adapter_sends_only_the_adapter(model, sent):
    sent(model)
    adapted = nn.Sequential(*(Adapted(part) if isinstance(part, nn.Linear) else part for part in model))
    assert sent(adapted) < LAYER_BYTES / 4
    adapted[2].up.weight.data.add_(1)
    assert sent(adapted) < LAYER_BYTES / 4


def test_a_large_vector_goes_up_once_and_keeps_its_names(client, model):
    x, parameters = torch.randn(3, WIDTH), dict(model.named_parameters())
    vector = {name: torch.randn_like(parameter) for name, parameter in reversed(parameters.items())}
    vector["2.weight"] = vector["0.weight"].clone()  # one file under two names
    gradient = torch.autograd.grad(model(x).sum(), list(parameters.values()), create_graph=True)
    expected = torch.autograd.grad(gradient, list(parameters.values()), [vector[name] for name in parameters])
    with Relay(client.url) as relay, gradserve.Client(relay.url) as counted:
        for limit in (12 * LAYER_BYTES, LAYER_BYTES / 20):
            hvp = counted.hvp(model, x, vector=vector, loss="sum").hvp
            torch.testing.assert_close(list(hvp.values()), list(expected), rtol=1e-3, atol=1e-2)
            assert relay.take() < limit


@given(st.lists(st.integers(0, 2 * ALONE_FROM_BYTES), max_size=30))
def test_cutting_keeps_each_tensor_once(sizes):
    tensors = {f"t{index}": torch.empty(size, dtype=torch.uint8) for index, size in enumerate(sizes)}
    found = []
    for key, content in cut(tensors):
        if key is None:
            group = [tensor.nbytes for tensor in content.values()]
            assert max(group) < ALONE_FROM_BYTES
            assert sum(group) <= GROUP_BYTES
        else:
            assert content.nbytes >= ALONE_FROM_BYTES
        found += [(key, content)] if key else content.items()
    assert sorted(name for name, _ in found) == sorted(tensors)
    assert all(tensor is tensors[name] for name, tensor in found)


@pytest.mark.parametrize("terminal", [True, False])
def test_bars_appear_only_for_someone_who_is_watching(client, model, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_meters, "DELAY_SECONDS", 0)
    client.grad(model, torch.ones(1, WIDTH), loss="sum")
    assert ("Uploading" in screen.getvalue(), "Downloading" in screen.getvalue()) == (terminal, terminal)
