"""One job's result as another's input, in every way that a job can be sent."""

import asyncio
import subprocess
import sys

import pytest
import torch
from torch import nn

import gradserve
from gradserve_common.protocol.registry import KINDS

torch.manual_seed(0)
MODEL = nn.Linear(3, 2, bias=False).double()
BATCH = X, Y = torch.randn(5, 3).double(), torch.randn(5, 2).double()
# The mean squared error of a linear map, in closed form.
GRADIENT = 2 * (X @ MODEL.weight.detach().T - Y).T @ X / Y.numel()
PRODUCT = 2 * GRADIENT @ X.T @ X / Y.numel()


@pytest.fixture(scope="module")
def gradient(client):
    return client.grad(MODEL, BATCH, loss="mse", wrt="both")


def test_a_gradient_is_a_vector_as_a_result_a_job_or_an_id(client, gradient):
    async def awaited():
        async with gradserve.AsyncClient(client.url) as other:
            return await other.hvp(MODEL, BATCH, loss="mse", vector=other.job(gradient.id))

    vectors = gradient, client.job(gradient.id), gradient.id, f"{gradient.id}:grad"
    results = [client.hvp(MODEL, BATCH, loss="mse", vector=vector) for vector in vectors]
    results += [asyncio.run(awaited()), client.hvp(MODEL, [BATCH, BATCH], loss="mse", vector=gradient, spread=2)]
    for result in results:
        torch.testing.assert_close(result.hvp["weight"], PRODUCT)


def test_by_id_over_http(client, http):
    made = http.post("/v1/jobs", json=KINDS["grad"].example_request, headers={"Prefer": "wait=30"}).json()["id"]
    by_value = {name: part.tolist() for name, part in client.job(made).result().grad.items()}
    by_id, inline = (
        client.job(http.post("/v1/jobs", json=KINDS["hvp"].example_request | {"vector": vector}).json()["id"]).result()
        for vector in ({"job": made}, {"inline": by_value})
    )
    torch.testing.assert_close(by_id.hvp, inline.hvp, check_dtype=False)


def test_a_part_of_a_result_is_a_batch_on_the_command_line(client, gradient, tmp_path):
    torch.save(MODEL, tmp_path / "model.pt")
    options = ["--model", tmp_path / "model.pt", "--data", f"{gradient.id}:input_grad", "--url", client.url]
    job_id = subprocess.check_output([sys.executable, "-m", "gradserve", "run", "forward", "--detach", *options])
    torch.testing.assert_close(client.job(job_id.decode().strip()).result().output, MODEL(gradient.input_grad))


def test_a_file_with_the_name_of_an_id_is_a_file(client, gradient, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(BATCH, gradient.id)
    torch.testing.assert_close(client.grad(MODEL, gradient.id, loss="mse").grad["weight"], GRADIENT)


def test_a_result_that_does_not_fit_says_why(client, gradient):
    output = client.forward(MODEL, X)
    for data, fields, words in [
        (BATCH, {"vector": output}, f"The vector is the result of the forward job {output.id}, which has nothing sha"),
        (BATCH, {"vector": f"{gradient.id}:hvp"}, "which has no 'hvp'.*It has grad, input_grad"),
        (BATCH, {"input_vector": gradient, "wrt": "input"}, "does not say which"),
        (gradient, {"vector": gradient}, "cannot stand for this job's batches"),
    ]:
        with pytest.raises(gradserve.InvalidData, match=f"(?s){words}"):
            client.hvp(MODEL, data, loss="mse", **fields)


def test_what_names_no_result_is_refused(client, http, gradient):
    for data, vector, words in [
        (BATCH, "0" * 20, "vector: there is no job 0{20}"),
        ([gradient, BATCH], gradient, "among other batches"),
    ]:
        with pytest.raises(gradserve.RequestError, match=words):
            client.hvp(MODEL, data, loss="mse", vector=vector)
    request = KINDS["grad"].example_request
    weighted = request | {"model": request["model"] | {"checkpoint": {"job": gradient.id}}}
    assert "does not hold its model's weights" in http.post("/v1/jobs", json=weighted).json()["detail"]
