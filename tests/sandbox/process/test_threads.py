"""How a job's threads follow the free cores. What that saves is in `benchmarks/busy.py`."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from gradserve_layers import AdditiveCoupling, Reversible, awaits_exact_replay
from gradserve_worker.sandbox.process.crowding import Crowding, Usage

SMALL_AND_HELD_UP = Usage(0.02, ran=0.008, waited=0.015, sleeps=10)


def after(crowding, *usages):
    for usage in usages:
        crowding.note(usage)
    return crowding.threads


@pytest.mark.parametrize(
    ("usages", "threads"),
    [
        ([Usage(0.02, ran=0.16, waited=0.002, sleeps=500)] * 100, 8),  # idle cores
        ([Usage(0.02, 0.1, 0.01, 50), *[Usage(0.02, 0.16, 0, 50)] * 5] * 20, 8),  # short bursts of other work
        ([Usage(0.2, ran=0.8, waited=0.1, sleeps=14)] * 20, 8),  # large operations
        ([SMALL_AND_HELD_UP], 1),
        ([SMALL_AND_HELD_UP, Usage(0.5, 0.25, 0.25, 0, idle_cores=0)], 1),
        ([SMALL_AND_HELD_UP, Usage(0.1, 0.1, 0, 0, idle_cores=5.9)], 7),  # one core stays busy
        ([SMALL_AND_HELD_UP, Usage(0.1, 0.1, 0, 0, idle_cores=30)], 8),
        ([SMALL_AND_HELD_UP, Usage(1.0, 0.5, 0.5, 0, idle_cores=0)], 2),  # a trial
    ],
)
def test_the_number_of_threads(usages, threads):
    assert after(Crowding(8, 8), *usages) == threads


def test_cores_that_only_look_idle_are_tried_ever_more_rarely():
    crowding, tries = Crowding(8, 8), 0
    for _ in range(100):
        tries += after(crowding, Usage(0.1, 0.1, 0, 0, idle_cores=7)) > 1
        if crowding.threads > 1:
            crowding.note(SMALL_AND_HELD_UP)
    assert 3 < tries < 15


def test_an_exact_replay_is_awaited_while_its_graph_lives():
    model = Reversible(AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2)), exact=True)
    gc.collect()
    assert not awaits_exact_replay()
    loss = model(torch.randn(3, 4)).sum()
    assert awaits_exact_replay()
    loss.backward()
    del loss
    assert not awaits_exact_replay()


PROGRAM = """
import os, time, torch
from gradserve_worker.sandbox.process.threads import Threads

torch.manual_seed(0)
threads, x, start = Threads(), torch.randn(2**16, dtype=torch.float64), time.monotonic()  # threads change the rounding
expected = x.tanh().sum()
for thread in os.listdir("/proc/self/task"):  # each is the other's busy neighbour
    os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
with threads.adapting(2):
    while (during := torch.get_num_threads()) == 2 and time.monotonic() < start + 30:
        x.tanh()
    torch.testing.assert_close(x.tanh().sum(), expected)
print(during, torch.get_num_threads())
with threads.adapting(1):
    print(torch.get_num_threads())
    torch.set_num_threads(3)
print(torch.get_num_threads())
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_a_job_whose_threads_wait_for_a_core_goes_on_with_one():
    variables = {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "MKL_DYNAMIC": "false", "GOMP_SPINCOUNT": "30000"}
    said = subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | variables, text=True)
    assert said.split() == ["1", "2", "1", "3"]
