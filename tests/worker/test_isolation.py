import os
import random
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.worker.faults import BATCH, Prints, Sound

CALLS = []


def printed(client, model, **fields):
    return client.job(client.grad(model, BATCH, loss="cross_entropy", **fields).id).logs()


def test_a_sandbox_stays_warm_for_the_same_code(client):
    assert printed(client, Prints()) == printed(client, Prints())


def test_other_code_gets_another_sandbox(client):
    class Other(Sound):
        def act(self):
            print(os.getpid(), end="\n")

    assert printed(client, Prints()) != printed(client, Other())


def test_fresh_shares_a_process_with_no_job_before_or_after(client):
    pids = [printed(client, Prints(), isolation=isolation) for isolation in ("warm", "fresh", "fresh", "warm")]
    assert len(set(pids)) == 4


class Remembers(Sound):
    count = 0

    def act(self):
        CALLS.append(1)
        Remembers.count += 1
        self.weight.data += 1
        print(os.getpid(), len(CALLS), Remembers.count, self.weight.sum().item())


def test_a_warm_sandbox_keeps_no_global_class_attribute_or_weight(client):
    model = Remembers()
    first = printed(client, model)
    assert first.split()[1:3] == ["1", "1"]
    assert printed(client, model) == first


class Meddles(Sound):
    def __init__(self, statement):
        super().__init__()
        self.statement = statement

    def act(self):
        print(os.getpid())
        exec(self.statement, {"torch": torch, "F": F, "os": os, "threading": threading, "time": time})


@pytest.mark.parametrize(
    "statement",
    [
        "torch.set_default_dtype(torch.float64)",
        "torch.set_default_device('cpu')",
        "torch.set_num_threads(torch.get_num_threads() + 1)",
        "torch.use_deterministic_algorithms(True)",
        "torch.set_flush_denormal(True)",
        "torch.autograd.set_detect_anomaly(True)",
        "torch.backends.mkldnn.enabled = False",
        "torch.nn.modules.module.register_module_forward_hook(lambda *_: None)",
        "torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x).__enter__()",
        "F.gelu = F.relu",
        "torch.nn.Tanh.forward = lambda self, x: x",
        "torch.Tensor.sin = torch.Tensor.cos",
        "os.environ['LEFT'] = 'behind'",
        "open('left', 'w').close()",
        "import signal; signal.alarm(60)",
        "threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
    ],
)
def test_a_job_that_changes_global_state_is_its_sandboxes_last(client, statement):
    before, meddling, after = (printed(client, Meddles(text)).split()[0] for text in ("", statement, ""))
    assert before == meddling != after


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

    names = printed(client, Looks()).split()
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
    for model.mib in (200, 1):
        peaks.append(client.grad(model, BATCH, loss="cross_entropy").stats.peak_memory_mib)
    assert 190 < peaks[0] < 260
    assert peaks[1] < 60


class Hoarding(torch.nn.Linear):
    def forward(self, x):
        hoard = [torch.ones(2**18) for _ in range(len(x))]  # a MiB for each sample, on the heap
        return super().forward(x) * hoard[-1][0]


def test_the_heap_that_one_job_leaves_is_not_counted_against_another(client):
    model = Hoarding(1, 1)
    for _ in range(2):
        assert client.grad(model, torch.ones(300, 1), loss="sum").stats["peak_memory_mib"] > 290
    for _ in range(2):  # in turns, as in training
        assert client.grad(model, torch.ones(2, 1), loss="sum").stats["peak_memory_mib"] < 60
        assert client.grad(model, torch.ones(300, 1), loss="sum").stats["peak_memory_mib"] > 290
    small = client.grad(model, torch.ones(2, 1), loss="sum", limits={"memory_mib": 100})
    assert small.stats["peak_memory_mib"] < 60
