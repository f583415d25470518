"""What a job takes from around the call, and says back: seeds, autocast, environment variables and warnings."""

import json
import os
import warnings
from os import environ

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradserve
from gradserve._request.arguments import make_request
from gradserve_common.protocol.environment import is_sandboxes_own
from gradserve_common.protocol.registry import JOB_REQUEST
from gradserve_worker.supervisor.machine.environment import PASSED_ON

X, Y = torch.linspace(-1, 1, 32).view(8, 4), torch.arange(8) % 3
LAYERS = [{"type": "Linear", "args": [4, 30]}, {"type": "Dropout"}]
JOB = {
    "kind": "forward",
    "mode": "train",
    "model": {"format": "layers", "layers": LAYERS},
    "data": [{"inline": {"input": X.tolist()}}],
}


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


def test_a_training_step_draws_a_fresh_seed_and_its_record_shows_it(client):
    model = Noisy(4, 3)

    def steps():
        torch.manual_seed(5)
        return [client.grad(model, X, loss="sum") for _ in range(3)]

    first, again = steps(), steps()
    assert len({it.loss for it in first}) == 3
    assert [it.loss for it in first] == [it.loss for it in again]
    assert client.grad(model, X, loss="sum", seed=first[1].record.seed).loss == first[1].loss


def test_shares_draw_from_one_seed_and_curvature_keeps_0(client):
    model, data = Noisy(4, 3), [(X, Y), (-X, Y)]
    spread = client.grad(model, data, loss="cross_entropy", spread=2)
    assert len({client.job(it).record.seed for it in spread.jobs}) == 1
    assert spread.loss == pytest.approx(client.grad(model, data, loss="cross_entropy", seed=spread.record.seed).loss)
    with pytest.warns(gradserve.JobWarning, match="dropout"):
        product = client.hvp(model, data, loss="cross_entropy", vector=torch.ones(15))
    assert (product.record.seed, product.warning_codes) == (0, ["dropout"])
    assert product.loss == pytest.approx(client.grad(model, data, loss="cross_entropy", seed=0).loss)


def test_over_http_the_service_draws_it_once_for_a_key_and_the_weights_stay(client, http):
    def sent(key, **fields):
        return http.post("/v1/jobs", json=JOB | fields, headers={"Idempotency-Key": key, "Prefer": "wait=30"}).json()

    key = os.urandom(8).hex()
    first, repeated, second, given = sent(key), sent(key), sent(key + "2"), sent(key + "3", seed=0)
    assert first["seed"] == repeated["seed"] != second["seed"]
    assert (given["seed"], first["warning_codes"]) == (0, ["no_checkpoint"])
    with pytest.warns(gradserve.JobWarning, match="no checkpoint"):
        a, b, c = (client.job(it["id"]).result().output for it in (first, second, given))
    assert not torch.equal(a, b)
    for other in (b, c):
        assert torch.equal(a[(a != 0) & (other != 0)], other[(a != 0) & (other != 0)])


def test_a_request_that_was_stored_with_no_seed_keeps_0_and_a_field_that_is_now_refused():
    assert JOB_REQUEST.validate_json(json.dumps(JOB | {"params": ["*"]})).noise_seed == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_travels(client, dtype):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

    def objective(model, batch):
        return (model(batch[0]) @ model[2].weight).float().square().mean()

    with torch.autocast("cpu", dtype):
        output, loss = model(X), objective(model, (X, Y))
        assert torch.equal(client.forward(model, X).output, output)
        found = client.submit("grad", model, (X, Y), objective=objective).result()
    assert found.loss == loss.item() != objective(model, (X, Y)).item()
    torch.testing.assert_close(found.grad["0.weight"], torch.autograd.grad(loss, model[0].weight)[0])


def swallowing():
    try:
        return os.environ["TEMPERATURE"]
    except Exception:
        return 1


READS = {
    "get": lambda: os.environ.get("TEMPERATURE", 1),
    "getenv": lambda: os.getenv("TEMPERATURE", "1"),
    "imported": lambda: environ.get("TEMPERATURE", 1),
    "in": lambda: 4 if "TEMPERATURE" in os.environ else 1,
    "expanded": lambda: os.path.expandvars("$TEMPERATURE"),
    "swallowed": swallowing,
    "copied": lambda: os.environ.copy().get("TEMPERATURE", 1),
}


class Tempered(nn.Linear):
    def __init__(self, read):
        super().__init__(4, 3)
        self.read = read

    def forward(self, x):
        return super().forward(x) / float(self.read())


@pytest.mark.parametrize("how", READS)
def test_a_variable_travels_only_if_it_is_listed_and_is_never_missed(client, monkeypatch, how):
    monkeypatch.setenv("TEMPERATURE", "4")
    monkeypatch.setenv("SECRET", "hunter2-hunter2")
    model = Tempered(READS[how])
    with pytest.raises(gradserve.InvalidModel, match="os.environ" if how == "copied" else "TEMPERATURE"):
        client.forward(model, X)
    result = client.forward(model, X, env=["TEMPERATURE"])
    torch.testing.assert_close(result.output, model(X))
    assert result.record.env == ["TEMPERATURE"]
    body = make_request("forward", model=model, data=X, env=["TEMPERATURE"]).body(())[1]
    assert b"hunter2" not in body
    assert b"SECRET" not in body


def test_a_variable_does_not_outlast_its_job_and_the_sandboxes_own_are_exempt(client, monkeypatch):
    model = Tempered(
        lambda: float(os.environ.get("TEMPERATURE", 1)) + 0 * len(os.environ["HOME"] + os.getenv("LC_ALL", ""))
    )
    monkeypatch.setenv("LC_ALL", "C")
    warm = client.forward(model, X, env={"TEMPERATURE": "2"})
    assert "2" not in warm.record.env
    torch.testing.assert_close(client.forward(model, X).output, 2 * warm.output)
    with pytest.raises(gradserve.RequestError, match="HOME is the sandbox's own"):
        client.forward(model, X, env=["HOME"])


def test_every_variable_that_a_sandbox_has_is_known_as_its_own(client):
    class Listing(nn.Module):
        def forward(self, x):
            return x, list(os.environ)

    names = client.forward(Listing(), X, env=[]).output[1]
    assert "HOME" in names
    assert [name for name in (*names, *PASSED_ON) if not is_sandboxes_own(name)] == []


def test_each_warning_is_raised_once_at_the_callers_line(client):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        job = client.submit("grad", nn.Linear(4, 1), [(X, X[:, 0])] * 2, loss=lambda o, t: F.mse_loss(o, t))
        result = job.result()
        job.result()
    raised = [it for it in shown if it.category is gradserve.JobWarning]
    assert [str(it.message) for it in raised] == result.warnings
    assert [it.message.code for it in raised] == result.warning_codes == ["broadcast", "model_warning"]
    assert {it.filename for it in raised} == {__file__}


def test_spread_loses_no_warning(client):
    class Branching(nn.ModuleList):
        def forward(self, x):
            warnings.warn(f"A batch of {len(x)}.", stacklevel=1)
            return self[len(x)](x)

    model = Branching(nn.Linear(4, 1, bias=False) for _ in range(3))
    with pytest.warns(gradserve.JobWarning) as shown:
        result = client.grad(model, [(X[:1],), (X[:2],)], loss="sum", spread=2)
    expected = ["A batch of 1.", "A batch of 2.", "The loss does not reach '0.weight': the result holds zeros there."]
    assert [str(it.message) for it in shown] == result.warnings == expected
    assert result.warning_codes == ["model_warning", "model_warning", "unreached"]
