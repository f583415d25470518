"""Through the real service. The library's own tests have the mathematics."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradserve
import gradserve_curvature
from gradserve_common.protocol.registry import KINDS
from tests.curvature.laplace_oracle import Dense, categorical, jacobian
from tests.curvature.oracle import mlp, randn, split

LOSS = {"loss": "cross_entropy"}


@pytest.fixture(scope="module")
def case():
    return mlp(), randn(7, 4), torch.randint(3, (7,))


def test_directions_come_in_any_form(client, case):
    model, x, y = case
    top = client.eigen(model, (x, y), k=2, **LOSS)
    expected = gradserve_curvature.landscape(
        gradserve_curvature.DataLoss(model, (x, y), **LOSS), top.eigenvectors, points=3
    )
    named = [{name: stack[row] for name, stack in top.eigenvectors.items()} for row in (0, 1)]
    rows = [torch.cat([part.flatten() for part in vector.values()]) for vector in named]
    for given in (top, named, rows, "eigen"):
        found = client.landscape(model, split([5, 2], x, y), directions=given, points=3, **LOSS)
        assert_close(found.losses, expected.losses, rtol=1e-3, atol=0)
        assert ("directions" in found.tensors) == (isinstance(given, str))
    line = client.landscape(model, (x, y), directions=list(named[0].values()), points=3, **LOSS)
    assert_close(line.losses, expected.losses[:, 1])
    assert ["around the model" in repr(found.plot()), "along a line" in repr(line.plot())] == [True, True]


def test_a_folder_of_checkpoints_is_a_path(client, tmp_path):
    torch.manual_seed(0)
    model, batch, losses = nn.Linear(4, 3), (torch.randn(7, 4), torch.randint(3, (7,))), []
    for step in (1, 2, 10, 20):
        nn.init.normal_(model.weight)
        torch.save({"model": model.state_dict(), "step": step}, tmp_path / f"step{step}.pt")
        losses.append(F.cross_entropy(model(batch[0]), batch[1]).item())
    found = client.landscape(model, batch, path=tmp_path, points=3, **LOSS)
    assert found.path_losses.tolist() == pytest.approx(losses)
    assert "of the variance" in found.plot()._repr_svg_()
    line = client.landscape(model, batch, path=[tmp_path / "step2.pt", model.state_dict()], points=2, **LOSS)
    assert line.losses.tolist() == pytest.approx([losses[1], losses[3]])
    torch.save({"weight": torch.ones(2, 2)}, tmp_path / "step3.pt")
    with pytest.raises(gradserve.InvalidModel, match=r"Checkpoint 2 of the path \(step3.pt\): Shapes differ"):
        client.landscape(model, batch, path=tmp_path, **LOSS)


def test_half_precision_does_not_round_small_steps_away(client, case):
    model, batch = mlp().bfloat16(), (case[1].bfloat16(), case[2])
    fields = LOSS | {"span": 1e-3, "points": 3, "axes": 1}
    half = client.landscape(model, batch, **fields).losses
    assert_close(half, client.landscape(model.float(), batch, **fields).losses)


def test_laplace_and_the_jacobian_behind_it(client, case):
    model, x, y = case
    dense = Dense(model, x, y, categorical)
    found = client.laplace(
        model, split([5, 2], x, y), structure="full", inputs=(x[:3], y[:3]), loss=nn.CrossEntropyLoss()
    )
    assert found.log_marginal_likelihood == pytest.approx(dense.evidence(found.prior_precision))
    assert_close(found.variance, dense.variance(x[:3], found.prior_precision))
    assert "evidence" in found.plot()._repr_svg_()
    rows = client.jacobian(model, split([5, 2], x), wrt="params").jacobian
    assert_close(torch.cat([part.flatten(2) for part in rows.values()], 2), jacobian(model, x))
    with pytest.raises(gradserve.RequestError, match=r"inputs: .*would ignore it as a target"):
        client.laplace(model, (x, y), inputs=[x[:2], x[2:]], **LOSS)


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        ("landscape", {"directions": "sharp"}, "directions: Input should be 'random' or 'eigen'"),
        ("landscape", {"directions": "eigen", "spread": 2}, "cannot be spread"),
        ("landscape", {"points": 5000}, "the limit is 1,001"),
        ("laplace", {"loss": "l1"}, "needs a likelihood"),
        ("laplace", {"loss": "cross_entropy", "noise": 1}, "noise applies only"),
        ("trace", {"groups": "layers"}, "groups: Input should be 'layer'"),
    ],
)
def test_a_request_that_cannot_work_is_refused_at_once(http, kind, fields, words):
    response = http.post("/v1/jobs", json=KINDS[kind].example_request | fields)
    assert response.status_code == 422
    assert words in response.json()["detail"]


def test_path_key_picks_among_the_sets_of_weights(client):
    torch.manual_seed(0)
    models, batch = [nn.Linear(4, 3) for _ in range(4)], (torch.randn(7, 4), torch.randint(3, (7,)))
    path = [{"model": models[at].state_dict(), "ema": models[at + 1].state_dict()} for at in (0, 2)]
    for key, hint in ((None, 'path_key="model"'), ("best", "Set path_key")):
        with pytest.raises(gradserve.InvalidModel, match=hint):
            client.landscape(models[0], batch, path=path, path_key=key, **LOSS)
    expected = pytest.approx([F.cross_entropy(model(batch[0]), batch[1]).item() for model in models[1::2]])
    assert client.landscape(models[0], batch, path=path, path_key="ema", points=2, **LOSS).losses.tolist() == expected
    swept = client.sweep("grad", models[0], batch, checkpoints=path, checkpoint_key="ema", **LOSS)
    assert [result.loss for result in swept.results.values()] == expected
