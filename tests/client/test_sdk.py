import asyncio
import os
import pickle
import threading
from datetime import UTC, datetime

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import gradserve
from gradserve.errors import job_error
from gradserve_common.protocol.records import JobRecord
from tests.service.line_job import SOURCE

X = torch.linspace(-1, 2, 21, dtype=torch.float64).view(7, 3).sin()
Y = X[:, :2].cos()
HALVES = [(X[:4], Y[:4]), (X[4:], Y[4:])]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def gradient(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters, create_graph=True), strict=True))


def assert_is_mse_gradient(result, model):
    loss = F.mse_loss(model(X), Y)
    assert result.loss == pytest.approx(loss.item())
    torch.testing.assert_close(result.grad, gradient(model, loss))


def quartic(output, target):
    return (output - target).pow(4).mean()


def penalised(model, batch):
    return quartic(model(batch[0]), batch[1]) + model[0].weight.square().sum()


DATA = {
    "tuple": lambda: (X, Y),
    "list": lambda: [X, Y],
    "arrays": lambda: (X.numpy(), Y.numpy()),
    "mapping": lambda: {"input": X, "target": Y},
    "nested": lambda: [(X,), Y],
    "two pairs": lambda: HALVES,
    "two mappings": lambda: [{"x": x, "y": y} for x, y in HALVES],
    "generator": lambda: (half for half in HALVES),
    "loader": lambda: DataLoader(TensorDataset(X, Y), batch_size=3),
}


@pytest.mark.parametrize("form", DATA)
def test_every_form_of_data(client, model, form):
    assert_is_mse_gradient(client.grad(model, DATA[form](), loss="mse"), model)


def test_paths_and_uploads_mix_with_tensors(client, model, tmp_path):
    np.savez(tmp_path / "first.npz", input=X[:4], target=Y[:4])
    uploaded = client.upload(HALVES)
    for data in (uploaded, [tmp_path / "first.npz", uploaded[1]], [str(tmp_path / "first.npz"), HALVES[1]]):
        assert_is_mse_gradient(client.grad(model, data, loss=F.mse_loss), model)


def test_a_large_batch_may_come_from_a_pipe(client, tmp_path):
    content = safetensors.torch.save({"input": torch.ones(100_000, 1)})
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[content], daemon=True).start()
    assert client.grad(nn.Linear(1, 1), tmp_path / "pipe", loss="sum").grad["weight"].item() == 100_000


def test_every_form_of_vector(client, model, tmp_path):
    vector = {name: parameter.detach().cos() for name, parameter in model.named_parameters()}
    first = gradient(model, F.mse_loss(model(X), Y))
    expected = gradient(model, sum((first[name] * vector[name]).sum() for name in vector))
    safetensors.torch.save_file(vector, tmp_path / "v")
    flat = torch.cat([part.flatten() for part in vector.values()])
    listed = list(vector.values())
    for form in (vector, listed, iter(listed), flat, flat.numpy(), tmp_path / "v", client.upload(vector)):
        torch.testing.assert_close(client.hvp(model, HALVES, vector=form, loss="mse").hvp, expected)


def test_own_losses_and_objectives(client, model):
    expected = gradient(model, quartic(model(X), Y))
    torch.testing.assert_close(client.grad(model, HALVES, loss=quartic).grad, expected)
    expected = gradient(model, penalised(model, (X, Y)))
    torch.testing.assert_close(client.grad(model, HALVES, objective=penalised).grad, expected)


def test_a_source_model_with_its_checkpoint_and_loss(client, tmp_path):
    path = tmp_path / "line.py"
    path.write_bytes(SOURCE + b"\ndef cube(output, target):\n    return (output**3).sum()\n")
    model = gradserve.Source(path, "Line", checkpoint={"w": torch.tensor([1.0])})
    result = client.grad(model, (torch.tensor([2.0]), torch.zeros(1)), loss=gradserve.Source(path, "cube"))
    assert (result.loss, result.grad["w"].item()) == (8, 24)


def test_submit_has_copied_a_large_model_and_its_data(client, tmp_path):
    model, x = nn.Linear(400, 400, bias=False), torch.ones(200, 400)
    nn.init.ones_(model.weight)
    job = client.submit("grad", model, x, loss="sum", wrt="both", tags="copied")
    nn.init.zeros_(model.weight)
    x.zero_()
    result = client.job(job.id).result(timeout=60)
    assert (result.grad["weight"].unique().item(), result.input_grad.unique().item()) == (200, 400)
    assert (job.status, job.done(), job.cancel(), model.weight.grad) == ("succeeded", True, False, None)
    assert [record.id for record in client.jobs(tag="copied")] == [job.id]
    job.save(tmp_path / "result")
    assert safetensors.torch.load_file(tmp_path / "result")["grad/weight"].equal(result.grad["weight"])
    job.delete()
    with pytest.raises(gradserve.RequestError) as caught:
        job.result()
    assert (caught.value.code, caught.value.status) == ("not_found", 404)


def test_the_async_client(client, model):
    async def use():
        async with gradserve.AsyncClient(client.url) as service:
            job = await service.submit("grad", model, await service.upload(HALVES), loss="mse")
            results = await asyncio.gather(job.result(60), service.grad(model, HALVES, loss="mse"))
            assert (await job.status, await job.done(), await job.logs()) == ("succeeded", True, "")
            return results

    for result in asyncio.run(use()):
        assert_is_mse_gradient(result, model)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": 7}, "model: expected an nn.Module"),
        ({"model": "absent.pt"}, "model: there is no file or folder absent.pt"),
        ({"data": iter(())}, "data: there are no batches"),
        ({"data": TensorDataset(X)}, "DataLoader"),
        ({"data": b"a file's content"}, "data: this is a value of type bytes. Give one batch"),
        ({"data": [{"input": object()}]}, r"data\[0\]: input is a object"),
        ({"data": "absent.npz"}, "Cannot read absent.npz"),
        ({"seed": object()}, "seed: "),
        ({"kind": "hvp"}, "kind: "),
        ({"seeed": 1}, "perhaps seed"),
    ],
)
def test_wrong_arguments_are_named(client, model, fields, words):
    with pytest.raises(gradserve.RequestError, match=words) as caught:
        client.grad(**{"model": model, "data": HALVES, "loss": "mse"} | fields)
    assert caught.value.code == "invalid_request"


def test_a_jobs_error_has_its_class_and_survives_pickling(client, model):
    def broken(output, target):
        raise ValueError("no good")

    with pytest.raises(gradserve.ModelError, match="no good") as caught:
        client.grad(model, HALVES, loss=broken)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), vars(copy)) == (gradserve.ModelError, vars(caught.value))
    assert (copy.code, copy.where["function"], copy.retryable) == ("model_error", "broken", False)


def test_a_newer_services_kinds_fields_and_codes_are_tolerated():
    error = {"code": "novel", "message": "New.", "more": 1}
    record = JobRecord(id="j", kind="novel", created_at=datetime.now(UTC), more=1, error=error)
    raised = job_error(record.id, record.error.model_dump())
    assert (type(raised), raised.code, str(raised)) == (gradserve.JobError, "novel", "New.")
