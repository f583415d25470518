"""A long job goes on from its saved state: after its worker is killed or stopped, and as a new job."""

import os
import signal
import time
import warnings

import pytest
import torch
from torch import nn

import gradserve
from tests.cluster import Cluster, eventually
from tests.sandbox.sharing.jobs import LOSS, batches, network

pytestmark = pytest.mark.filterwarnings("ignore::gradserve.JobWarning")


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("resume"), checkpoint_seconds=0.1, lease_seconds=2) as cluster:
        cluster.start_service()
        cluster.worker = cluster.start_worker()
        yield cluster


@pytest.fixture(scope="module")
def client(parts):
    with parts.client() as client:
        yield client


class Slow(nn.Module):
    """It takes its time only if the job's `env` says so, and prints a dot for each batch."""

    def forward(self, x):
        print(".", end="")
        time.sleep(float(os.environ["NAP"]))
        return x


class Remembering(Slow):
    seen = 0

    def forward(self, x):
        self.seen += 1
        return super().forward(x) * self.seen


def naps(seconds):
    return {"env": {"NAP": str(seconds)}}


def states(parts):
    return list(parts.blobs.glob("v1/default/states/*"))


def test_a_job_outlasts_a_kill_and_a_stop_and_is_not_begun_again(client, parts):
    model, data = network(Slow(), nn.BatchNorm1d(4), nn.Dropout()), batches([3] * 60)
    expected = client.grad(model, data, seed=1, **LOSS, **naps(0))
    job = client.submit("grad", model, data, seed=1, **LOSS, **naps(0.05))
    eventually(lambda: job.record.progress.done >= 20)
    parts.kill(parts.worker)
    parts.worker = parts.start_worker()
    eventually(lambda: job.record.attempts == 2 and job.record.progress.done >= 35)
    parts.worker.send_signal(signal.SIGTERM)
    assert parts.worker.wait(20) == 0
    assert job.record.status == "queued"
    assert parts.redis.hget(f"gs:job:{job.id}", "spared") == "2"
    parts.worker = parts.start_worker()
    result = job.result(60)
    torch.testing.assert_close(result.tensors, expected.tensors, rtol=1e-12, atol=0)
    assert result.record.attempts == 3
    # The batches that were left, and the first two, which run again in case they left a mark on the model.
    assert 0 < job.logs().count(".") <= (60 - 35) + 2
    eventually(lambda: not states(parts))


@pytest.mark.parametrize("kind", ["hvp", "attribution", "index", "factors"])
def test_a_job_that_is_out_of_time_is_continued_by_another(client, parts, kind):
    model, data = network(Slow()).eval(), batches([2] * 30)
    own = {
        "hvp": {"vector": torch.ones(31)},
        "attribution": {"queries": data[0], "top_k": 4},
        "index": {},
        "factors": {"max_samples": 56},
    }[kind]
    fields = LOSS | own | naps(0.05 if kind == "hvp" else 0.02)
    with pytest.raises(gradserve.JobTimeout, match="resume=") as caught:
        client.run(kind, model, data, limits={"run_s": 1.2}, **fields)
    earlier = caught.value.details["resume"]
    with pytest.raises(gradserve.InvalidData, match="differ in data"):
        client.run(kind, model, data[1:], resume=earlier, **fields)
    again = {"resume": earlier, "spread": 2 if kind == "factors" else None}
    result, expected = (client.run(kind, model, data, **fields | more) for more in (again, naps(0)))
    assert client.job(result.id).logs().count(".") < client.job(expected.id).logs().count(".") - 5
    found = [client.job(each.id).result(download=True) for each in (result, expected)]
    part = {"index": lambda each: each.index["rows"], "factors": lambda each: each.factors["traces"]}
    torch.testing.assert_close(*map(part.get(kind, lambda each: each.tensors), found))
    eventually(lambda: not states(parts))
    with pytest.raises(gradserve.RequestError, match="has left no saved state"):
        client.run(kind, model, data, resume=earlier, **fields)


class Centring(Slow):
    centre = None

    def forward(self, x):
        if self.centre is None:
            self.centre = x.detach().mean(0)
        if len(x) == 1:
            warnings.warn("A lone sample.", stacklevel=1)
        return super().forward(x) - self.centre


def test_what_the_first_batches_left_holds_after_a_resume(client):
    """The model's centre, a warning, and the seed of the dropout."""
    model, data = network(Centring(), nn.Dropout()), batches([2] * 5 + [1] + [2] * 24)
    with pytest.raises(gradserve.JobTimeout) as caught:
        client.grad(model, data, limits={"run_s": 1}, **LOSS, **naps(0.05))
    result = client.grad(model, data, resume=caught.value.details["resume"], **LOSS, **naps(0.05))
    expected = client.grad(model, data, seed=result.record.seed, **LOSS, **naps(0))
    torch.testing.assert_close(result.grad, expected.grad)
    assert result.warnings == expected.warnings == ["A lone sample."]


def test_a_model_that_remembers_its_batches_is_not_resumed(client):
    with pytest.raises(gradserve.JobTimeout) as caught:
        client.grad(network(Remembering()), batches([2] * 30), limits={"run_s": 1}, **LOSS, **naps(0.05))
    assert "resume" not in caught.value.details


@pytest.mark.parametrize("kind", ["eigen", "solve"])
def test_a_job_that_is_out_of_products_is_continued_by_another(client, parts, kind):
    model, data = network(), batches()
    fields = LOSS | {"tol": 1e-9} | ({"vector": torch.ones(31), "damping": 3.0} if kind == "solve" else {})
    with pytest.raises(gradserve.NotConverged, match="resume=") as caught:
        client.run(kind, model, data, max_products=4, **fields)
    short = client.run(kind, model, data, max_products=7, on_unconverged="warn", resume=caught.value.job_id, **fields)
    result, expected = client.run(kind, model, data, resume=short, **fields), client.run(kind, model, data, **fields)
    name = "eigenvalues" if kind == "eigen" else "solution"
    torch.testing.assert_close(getattr(result, name), getattr(expected, name))
    assert (short.products, result.loss) == (7, pytest.approx(expected.loss))
    eventually(lambda: not states(parts))


def test_a_damaged_state_is_not_used(client, parts):
    model, data = network(), batches()
    with pytest.raises(gradserve.NotConverged) as caught:
        client.eigen(model, data, max_products=4, **LOSS)
    (state,) = states(parts)
    state.write_bytes(state.read_bytes()[:-8] + b"damaged!")
    result, expected = client.eigen(model, data, resume=caught.value.job_id, **LOSS), client.eigen(model, data, **LOSS)
    assert (result.eigenvalues, result.products) == (expected.eigenvalues, expected.products)
