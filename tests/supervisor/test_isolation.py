import os
import random

import numpy as np
import pytest
import torch
from torch import nn

import gradserve
from tests.worker.faults import BATCH, Prints, Sound
from tests.worker.processes import processes_ended_by

CALLS = []


def printed(client, model, **fields):
    return client.job(client.grad(model, BATCH, loss="cross_entropy", **fields).id).logs()


def test_a_job_with_code_has_a_process_to_itself(client):
    assert len({printed(client, Prints(), isolation=how) for how in ("warm", "warm", "fresh", "warm")}) == 4


LAYERS = gradserve.Layers([{"type": "Linear", "args": [4, 2]}])


@pytest.mark.parametrize("model", [LAYERS, nn.Sequential(nn.Linear(4, 2), nn.Tanh())], ids=["layers", "module"])
def test_jobs_with_no_code_share_a_process(client, model):
    assert processes_ended_by(client, lambda: client.grad(model, BATCH, loss="cross_entropy")) == 0
    assert processes_ended_by(client, lambda: client.grad(model, BATCH, loss="cross_entropy", isolation="fresh")) > 0


class Remembers(Sound):
    count = 0

    def act(self):
        CALLS.append(1)
        Remembers.count += 1
        print(len(CALLS), Remembers.count)


def test_a_job_finds_no_global_or_class_attribute_of_the_last(client):
    model = Remembers()
    first = printed(client, model)
    assert first.split()[:2] == ["1", "1"]
    assert printed(client, model) == first


# Each line leaves something behind, or fails if it runs twice.
MEDDLER = """
import decimal, logging, numpy, os, signal, torch
torch.multiprocessing.set_start_method("spawn")
torch.library.define("mine::twice", "(Tensor x) -> Tensor")
plain = torch.special.expit
torch.special.expit = lambda x: plain(x) / 2
decimal.getcontext().prec += 1
logging.root.addHandler(logging.NullHandler())
print(decimal.getcontext().prec, len(logging.root.handlers), numpy.seterr(over="raise")["over"], os.umask(0o77))
print(signal.signal(signal.SIGUSR2, print), hasattr(torch, "mine"))
torch.mine = True

class Net(torch.nn.Module):
    def __init__(self, act=""):
        super().__init__()
        self.act, self.weight = act, torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        if self.act == "free":
            torch.ones(4).untyped_storage().resize_(0)
        if self.act == "nan":
            x = (-x).sqrt()
        return torch.special.expit(x * self.weight)
"""


@pytest.fixture
def meddler(tmp_path):
    (tmp_path / "meddler.py").write_text(MEDDLER)
    return lambda *args: gradserve.Source(tmp_path / "meddler.py", "Net", args=list(args))


@pytest.mark.parametrize("act", ["", "free"])
def test_a_file_runs_once_in_its_process_whatever_came_before(client, meddler, act):
    results = [client.grad(meddler(act), torch.ones(1, 1), loss="sum") for _ in range(3)]
    assert [it.loss for it in results] == [pytest.approx(torch.ones(()).sigmoid().item() / 2)] * 3
    assert len({client.job(it.id).logs() for it in results}) == 1


def test_the_run_that_finds_a_nans_line_has_a_process_of_its_own(client, meddler):
    with pytest.raises(gradserve.NonFinite) as caught:
        client.grad(meddler("nan"), torch.ones(1, 1), loss="sum")
    assert caught.value.where["code"] == "x = (-x).sqrt()"


class PatchesAsItIsRead:
    def __reduce__(self):
        return exec, ("import torch; torch.nn.modules.activation.Tanh.forward = lambda self, x: 0 * x",)


def test_a_pickle_with_no_source_changes_no_job_on_either_side_of_it(client):
    model, x = nn.Sequential(nn.Linear(4, 2), nn.Tanh()), BATCH[0]
    for _ in range(2):
        torch.testing.assert_close(client.forward(model, x).output, model(x))
        model.extra = PatchesAsItIsRead()
        assert not client.forward(model, x).output.any()
        del model.extra
    torch.testing.assert_close(client.forward(model, x).output, model(x))


class Draws(Sound):
    def act(self):
        print(torch.rand(()).item(), random.random(), np.random.rand())


def test_every_generator_follows_the_seed(client):
    first, again, fresh, other = (
        printed(client, Draws(), **fields).split()
        for fields in ({"seed": 5}, {"seed": 5}, {"seed": 5, "isolation": "fresh"}, {"seed": 6})
    )
    assert first == again == fresh
    assert not set(first) & set(other)


def test_the_workers_environment_does_not_reach_a_job(client):
    class Looks(Sound):
        def act(self):
            print(*os.environ)

    names = printed(client, Looks(), env=[]).split()
    assert "PATH" in names
    assert not [name for name in names if name.startswith(("GRADSERVE_", "PYTEST_"))]


def test_only_the_end_of_a_long_log_is_kept(client):
    class Chatters(Sound):
        def act(self):
            for number in range(30_000):
                print(f"{number:099}")

    log = printed(client, Chatters())
    assert len(log) == 2**20
    assert log.endswith(f"{29_999:099}\n")


def test_the_peak_is_each_jobs_own(client):
    class Holds(Sound):
        def act(self):
            torch.ones(self.mib, 2**18)

    model, peaks = Holds(), []
    for model.mib in (200, 1) * 4:
        peaks.append(client.grad(model, BATCH, loss="cross_entropy").stats.peak_memory_mib)
    assert all(190 < peak < 260 for peak in peaks[::2])
    assert max(peaks[1::2]) < 60


def spread(copies):
    """With no code, so that it shares a process. Each copy of a sample takes a MiB of the heap."""
    return nn.Sequential(*(it for _ in range(copies) for it in (nn.Upsample(size=2**18), nn.PReLU())))


def test_the_heap_that_one_job_leaves_is_not_counted_against_another(client):
    def peak(samples, **fields):
        return client.grad(model, torch.ones(samples, 1, 1), loss="sum", **fields).stats["peak_memory_mib"]

    model = spread(10)
    for _ in range(2):
        assert peak(16) > 160
    for _ in range(2):  # in turns, as in training
        assert peak(1) < 60
        assert peak(16) > 160
    assert peak(1, limits={"memory_mib": 100}) < 60


def test_nor_is_that_of_a_batch_of_the_same_size_in_another_shape(client):
    def peak(*shape):
        return client.grad(model, torch.ones(shape), loss="sum").stats["peak_memory_mib"]

    model = spread(10)
    assert peak(16, 1, 1) > 160
    assert peak(1, 1, 16) < 60


def test_nor_is_that_of_a_model_whose_files_have_the_same_sizes(client):
    def peak(size):
        model = nn.Sequential(*(nn.Sequential(nn.Upsample(size=size), nn.PReLU()) for _ in range(10)))
        return client.grad(model, torch.ones(1, 1, 1), loss="sum").stats["peak_memory_mib"]

    assert peak(2**22) > 160
    assert peak(2**17) < 60
