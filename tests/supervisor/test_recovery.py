"""Jobs that really run out of memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradserve

LIMITS = {"memory_mib": 200}


def wide(samples):
    """Each activation takes 0.5 MiB a sample, for little arithmetic."""
    torch.manual_seed(0)
    body = [nn.Conv1d(1, 16, 1), nn.BatchNorm1d(16), nn.Tanh(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 3)]
    return nn.Sequential(*body).eval(), (torch.randn(samples, 1, 8192), torch.randint(3, (samples,)))


def test_a_gradient_recovers(client):
    model, (x, y) = wide(192)
    result = client.grad(model, (x, y), loss="cross_entropy", limits=LIMITS)
    loss = F.cross_entropy(model(x), y)
    expected = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(list(result.grad.values()), list(expected), rtol=1e-3, atol=1e-4)
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    assert any("pieces" in warning for warning in result.warnings)


def test_a_product_recovers(client):
    model, (x, y) = wide(64)
    parameters = list(model.parameters())
    vector = [torch.randn_like(it) for it in parameters]
    result = client.hvp(model, (x, y), vector=vector, loss="cross_entropy", limits=LIMITS)
    grads = torch.autograd.grad(F.cross_entropy(model(x), y), parameters, create_graph=True)
    expected = torch.autograd.grad(grads, parameters, vector)
    torch.testing.assert_close(list(result.hvp.values()), list(expected), rtol=1e-3, atol=1e-4)
    assert any("pieces" in warning for warning in result.warnings)


def test_batch_norm_in_train_mode_fails_with_the_peak_and_the_limit(client):
    model, batch = wide(192)
    with pytest.raises(gradserve.OutOfMemory, match="mixes samples in train mode") as raised:
        client.grad(model.train(), batch, loss="cross_entropy", limits=LIMITS)
    assert raised.value.details["limit_mib"] == 200
    assert raised.value.details["peak_mib"] > 0


@pytest.mark.parametrize(
    ("kind", "fields", "asked", "cure"),
    [
        ("eigen", {"k": 300}, "k=300", "Lower k"),
        ("solve", {"vector": torch.ones(1, 1).expand(64, 2**18), "damping": 1}, "64 vectors", "Solve for fewer"),
    ],
)
def test_an_estimators_own_vectors_are_not_blamed_on_the_batch(client, kind, fields, asked, cure):
    """Each vector takes 1 MiB. The last job is let in, and runs out of memory all the same."""
    model, batch = nn.Sequential(nn.Linear(511, 512), nn.Tanh()), (torch.randn(2, 511), torch.randn(2, 512))
    with pytest.raises(gradserve.OutOfMemory, match=f"{asked}.* for its own vectors") as raised:
        client.run(kind, model, batch, loss="mse", limits=LIMITS, **fields)
    assert raised.value.hint.startswith(cure)
    assert "sample" not in raised.value.message


def test_density_does_without_a_basis_that_does_not_fit(client):
    batch = torch.randn(4, 511), torch.randn(4, 512)
    result = client.density(nn.Linear(511, 512), batch, loss="mse", steps=40, probes=2, limits={"memory_mib": 80})
    assert not result.warnings
