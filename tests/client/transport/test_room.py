"""What the SDK leaves on the service, under a quota of a few models."""

from contextlib import suppress

import httpx
import numpy as np
import pytest
import torch
from torch import nn

import gradserve
from tests.cluster import eventually
from tests.service.line_job import refusal, send

QUOTA = 6 * 2**20
STEPS = 10


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with gradserve.local(data_dir=folder, max_tenant_bytes=QUOTA, threads=1) as client:
        yield client, folder


@pytest.fixture
def client(service):
    yield service[0]
    for record in service[0].jobs(limit=1000, brief=True):
        service[0].job(record.id).delete()


def stored_bytes(service):
    total = 0
    for path in (service[1] / "blobs/v1").glob("*/*/*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def train(client, model, **fields):
    optimizer, results = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(STEPS):
        results.append(client.grad(model, [tuple(torch.randn(2, 2, model.in_features))] * 2, loss="mse", **fields))
        results[-1].apply(model)
        optimizer.step()
    return results


@pytest.mark.parametrize("fields", [{}, {"spread": 2}])
def test_a_training_loop_stays_within_the_cache(client, service, fields):
    first = train(client, nn.Linear(400, 400), **fields)[0]
    eventually(lambda: stored_bytes(service) <= QUOTA / 2)  # the files of a spread's shares go within a second
    job = client.job(first.id)
    assert (job.record.status, job.record.result_evicted) == ("succeeded", True)
    with pytest.raises(gradserve.RequestError, match="evicted") as caught:
        job.result()
    assert (caught.value.code, caught.value.status) == ("result_evicted", 410)


def test_a_result_that_came_with_its_answer_is_cached_too(client):
    small = client.grad(nn.Linear(2, 2), torch.ones(1, 2), loss="sum")
    train(client, nn.Linear(400, 400))
    eventually(lambda: client.job(small.id).record.result_evicted)


def test_what_is_uploaded_tagged_submitted_or_sent_by_hand_stays(client):
    model, data = nn.Linear(2, 2), client.upload(torch.randn(3, 2))
    with httpx.Client(base_url=client.url, timeout=90, trust_env=False) as http:
        ids = [
            client.grad(model, data, loss="sum", tags="mine").id,
            client.submit("grad", model, data, loss="sum").result().id,
            send(http, {"Prefer": "wait=60, result"}).json()["id"],
        ]
        train(client, nn.Linear(400, 400))
        assert all(client.job(it).result().grad for it in ids)
        path = f"/v1/blobs/{data.payloads[0].digest}"
        assert http.head(path).status_code == 200
        client.delete_blobs(data)
        client.delete_blobs(data)
        refusal(http.delete(path), 404, "not_found")
    assert client.grad(model, data, loss="sum").grad  # it is sent again


def test_submitted_jobs_fill_the_quota_until_they_are_deleted(client, service):
    model, x = nn.Linear(400, 400), torch.ones(1, 400)
    with pytest.raises(gradserve.StorageFull, match="MAX_TENANT_BYTES"):
        [client.submit("grad", model, x, loss="sum").result() for _ in range(STEPS)]
    eventually(lambda: stored_bytes(service) <= QUOTA)  # the last result is removed as its job fails
    client.job(client.jobs(status="succeeded")[0].id).delete()
    assert client.submit("grad", model, x, loss="sum").result().grad


def test_a_remote_module_trains_on_and_an_operator_stays_one_matrix(client):
    model, x = nn.Linear(300, 300), torch.randn(2, 300)
    matrix = client.operator(model, (x, x), loss="mse", params="bias")
    before = matrix @ np.ones(300)
    remote, optimizer = client.remote(model), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2 * STEPS):
        remote(x).square().mean().backward()
        optimizer.step()
    np.testing.assert_array_equal(matrix @ np.ones(300), before)


def test_a_sweep_sends_fewer_at_once_when_their_results_do_not_fit(client):
    models, x = [nn.Linear(600, 600) for _ in range(6)], torch.randn(2, 600)  # four of them fill the quota
    sweep = client.sweep("grad", models[0], (x, x), checkpoints=[model.state_dict() for model in models], loss="mse")
    assert not sweep.errors
    expected = [nn.functional.mse_loss(model(x), x).item() for model in models]
    assert [result.loss for result in sweep.results.values()] == pytest.approx(expected)


def test_a_spreads_result_takes_the_place_of_its_shares(client):
    model, data = nn.Linear(640, 640), [torch.ones(1, 640)] * 4  # the quota holds its weights and two gradients
    with pytest.raises(gradserve.StorageFull, match="a lower spread") as caught:
        client.grad(model, data, loss="sum", spread=4)
    assert client.job(caught.value.details["share"]).record.parent == caught.value.job_id
    result = client.grad(model, data, loss="sum", spread=2)
    torch.testing.assert_close(result.grad["weight"], torch.full((640, 640), 4.0))
    with pytest.raises(gradserve.RequestError, match=f"Ask for the result of job {result.id}"):
        client.job(result.jobs[0]).result()
    client.job(result.id).delete()
    assert not {record.id for record in client.jobs()} & set(result.jobs)
