"""`result.apply`, against a backward pass in this process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradserve


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
    model[3].weight = model[0].weight
    model[3].bias.requires_grad_(False)
    return model


@pytest.fixture
def batch(model):
    return torch.randn(8, 3), torch.randn(8, 3)


def state(model):
    return [it.grad for it in model.parameters()], list(model.buffers())


@pytest.mark.parametrize("wraps", ["nothing", "the job's model", "the model at home"])
def test_it_writes_what_a_backward_pass_would(client, model, batch, wraps):
    local = copy.deepcopy(model)
    F.mse_loss(local(batch[0]), batch[1]).backward()
    sent = nn.DataParallel(model) if wraps == "the job's model" else model
    result = client.grad(sent, batch, loss="mse", dtype="float64")
    for _ in range(2):  # the second replaces the first
        result.apply(nn.DataParallel(model) if wraps == "the model at home" else model)
    assert_close(state(model), state(local))


def test_the_model_gets_copies(client, model, batch):
    result = client.grad(model, batch, loss="mse")
    with torch.inference_mode():
        result.apply(model)
    model.zero_grad(set_to_none=False)
    assert result.grad["0.weight"].any()


def test_a_forward_job_has_buffers_only(client, model, batch):
    local = copy.deepcopy(model)
    local(batch[0])
    client.forward(model, batch[0]).apply(model)
    assert_close(state(model), state(local))


def test_a_result_that_does_not_fit_changes_nothing(client, model, batch):
    result, wider, untied = client.grad(model, batch, loss="mse"), copy.deepcopy(model), copy.deepcopy(model)
    wider[1].running_var = torch.ones(4)
    untied[3].weight = nn.Parameter(torch.ones(3, 3))
    for misfit, target, words in [
        (result, wider, r"running_var is float32 \(3,\), but the model's buffer is float32 \(4,\)"),
        (result, model[:1], "such as 1.weight, are not in this model"),
        (client.grad(untied, batch, loss="mse"), model, "0.weight and 3.weight are tied"),
        (client.grad(model, batch, loss="mse", per_sample=True, mode="eval"), model, "per_sample"),
        (client.forward(model, batch[0], mode="eval"), model, "no grad and no buffers"),
    ]:
        before = copy.deepcopy(state(target))
        with pytest.raises(gradserve.RequestError, match=words):
            misfit.apply(target)
        assert_close(state(target), before)
