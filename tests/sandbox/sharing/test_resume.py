"""A long job goes on from its saved state: after its worker is killed or stopped, and as a new job."""

import os
import signal
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import gradserve
from gradserve_worker.supervisor.storage.states import Schedule
from tests.cluster import Cluster, eventually
from tests.devices.fixtures import patched
from tests.sandbox.sharing.jobs import LOSS, batches, network
from tests.worker.holding import hold, is_held, let_go

pytestmark = pytest.mark.filterwarnings("ignore::gradserve.JobWarning")

SAVE_SECONDS = 0.1
LIMITS = {"run_s": 3}  # a job that is to run out of time is held, and needs a fraction of this to get there
# So that what is saved depends on the job alone: a slow disk does not make saves rarer, and a stall earns no attempt.
STEADY = """
import sys
if "gradserve_worker.sandbox" not in sys.orig_argv:
    from gradserve_worker.supervisor.attempt import post_mortem
    from gradserve_worker.supervisor.storage import states
    states.SHARE_OF_TIME = post_mortem.PAUSE_SHARE = 1e9
"""


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("resume"), checkpoint_seconds=SAVE_SECONDS, lease_seconds=6) as cluster:
        cluster.steady = patched(tmp_path_factory.mktemp("patch"), STEADY)
        cluster.start_service()
        cluster.worker = cluster.start_worker(cluster.steady)
        yield cluster


@pytest.fixture(scope="module")
def client(parts):
    with parts.client() as client:
        yield client


class Slow(nn.Module):
    """It prints a dot for each batch, and holds its process after as many as the job's `env` says.

    The first batch takes long enough for the model to be watched, and those on either side of the hold for a save.
    """

    def forward(self, x):
        with Path("batches").open("ab") as tally:  # not in the model, which would then remember its batches
            done, held_after = tally.tell(), int(os.environ["HELD_AFTER"])
            tally.write(b".")
        if done == held_after:
            hold()
        if done in (0, held_after - 1, held_after):
            time.sleep(1.5 * SAVE_SECONDS)
        print(".", end="")
        return x


class Remembering(Slow):
    seen = 0

    def forward(self, x):
        self.seen += 1
        return super().forward(x) * self.seen


def held_after(count):
    return {"env": {"HELD_AFTER": str(count)}}


UNHELD = held_after(-1)


def states(parts):
    return list(parts.blobs.glob("v1/default/states/*"))


def test_a_job_outlasts_a_kill_and_a_stop_and_is_not_begun_again(client, parts):
    model, data = network(Slow(), nn.BatchNorm1d(4), nn.Dropout()), batches([3] * 55)
    expected = client.grad(model, data, seed=1, **LOSS, **UNHELD)
    job = client.submit("grad", model, data, seed=1, **LOSS, **held_after(20))
    eventually(lambda: is_held(job))
    first_log = job.logs()
    parts.kill(parts.worker)
    parts.worker = parts.start_worker(parts.steady)
    eventually(lambda: job.record.attempts == 2 and is_held(job) and job.logs() != first_log)
    parts.worker.send_signal(signal.SIGTERM)
    eventually(lambda: any(slot.fault for slot in client.workers()))  # it has heard
    let_go(job.logs())
    assert parts.worker.wait(60) == 0
    assert job.record.status == "queued"
    assert parts.redis.hget(f"gs:job:{job.id}", "spared") == "2"
    parts.worker = parts.start_worker(parts.steady)
    result = job.result(60)
    torch.testing.assert_close(result.tensors, expected.tensors, rtol=1e-12, atol=0)
    assert result.record.attempts == 3
    # Each attempt before it added 20 batches. The first batch runs again, in case it left a mark on the model.
    assert job.logs().count(".") == (55 - 2 * 20) + 1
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
    expected = client.run(kind, model, data, **LOSS, **own, **UNHELD)
    all_batches = client.job(expected.id).logs().count(".")
    fields = LOSS | own | held_after(all_batches * 3 // 5)  # past half, so the next job ends before it would be held
    with pytest.raises(gradserve.JobTimeout, match="resume=") as caught:
        client.run(kind, model, data, limits=LIMITS, **fields)
    earlier = caught.value.details["resume"]
    with pytest.raises(gradserve.InvalidData, match="differ in data"):
        client.run(kind, model, data[1:], resume=earlier, **fields)
    result = client.run(kind, model, data, resume=earlier, spread=2 if kind == "factors" else None, **fields)
    assert client.job(result.id).logs().count(".") < all_batches - 5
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
        client.grad(model, data, limits=LIMITS, **LOSS, **held_after(20))
    result = client.grad(model, data, resume=caught.value.details["resume"], **LOSS, **held_after(20))
    expected = client.grad(model, data, seed=result.record.seed, **LOSS, **UNHELD)
    torch.testing.assert_close(result.grad, expected.grad)
    assert result.warnings == expected.warnings == ["A lone sample."]


def test_a_model_that_remembers_its_batches_is_not_resumed(client):
    with pytest.raises(gradserve.JobTimeout) as caught:
        client.grad(network(Remembering()), batches([2] * 30), limits=LIMITS, **LOSS, **held_after(20))
    assert "resume" not in caught.value.details


def test_a_job_saves_once_more_before_its_time_is_out():
    schedule, saves = Schedule(every_s=600, spent_s=0, is_stopping=lambda: False), []
    for now in range(100):
        if schedule.is_due(now, limit_s=100):
            schedule.note_save(now)
            saves.append(now)
    assert saves == [95]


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
    eventually(lambda: len(states(parts)) == 1)  # any that it saved on the way are deleted later
    (state,) = states(parts)
    state.write_bytes(state.read_bytes()[:-8] + b"damaged!")
    result, expected = client.eigen(model, data, resume=caught.value.job_id, **LOSS), client.eigen(model, data, **LOSS)
    assert (result.eigenvalues, result.products) == (expected.eigenvalues, expected.products)
