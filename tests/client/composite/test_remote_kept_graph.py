"""The backward pass of a remote call uses the graph of its forward pass, or else runs that again."""

import os
import signal
import time
from contextlib import suppress

import psutil
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradserve
from gradserve_worker.supervisor.sandboxes.kept_call import KEEP_SECONDS
from tests.cluster import eventually


class TimesPid(nn.Module):
    """Its output names its process, so another process cannot repeat it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self):
        return self.weight * os.getpid()


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(200))

    def forward(self, x):
        return nn.functional.dropout(self.weight * x)


class CountsInHook(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.register_buffer("passes", torch.zeros(()))

    def forward(self):
        passes, y = self.passes.add_(1), self.weight * 2
        y.register_hook(lambda gradient: gradient * passes.add_(10))
        return y


class DiesAfterWaiting(nn.Module):
    """As if it had been killed at the last moment of its wait."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self):
        signal.signal(signal.SIGCONT, lambda *_: os.abort())  # the graph of a model with a hook is not kept
        return self.weight * 2


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def within(seconds, holds):
    end = time.monotonic() + seconds
    while not holds() and time.monotonic() < end:
        time.sleep(0.02)
    return holds()


def waiting_sandboxes(client):
    stopped = []
    for process in psutil.Process(client.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # an earlier job's sandbox may just be ending
            if process.status() == psutil.STATUS_STOPPED:
                stopped.append(process)
    return stopped


def test_the_forward_pass_runs_once(client):
    model = TimesPid()
    y = client.remote(model)()
    y.backward()
    assert model.weight.grad == y
    assert within(30, lambda: not psutil.pid_exists(int(y)))


def test_a_waiting_sandbox_is_stopped_and_goes_in_time(client):
    pid = int(client.remote(TimesPid())())
    time.sleep(2)  # longer than a process may be stopped by anyone else
    assert psutil.Process(pid).status() == psutil.STATUS_STOPPED
    assert within(KEEP_SECONDS + 5, lambda: not psutil.pid_exists(pid))


def test_another_job_ends_the_wait(client):
    pid = int(client.remote(TimesPid())())
    client.forward(nn.Linear(2, 2), torch.ones(1, 2))
    assert within(KEEP_SECONDS / 2, lambda: not psutil.pid_exists(pid))


def test_each_backward_pass_has_its_own_calls_masks(client):
    model, x = Noisy(), torch.rand(200) + 1
    remote = client.remote(model)
    first, second = remote(x), remote(x)
    assert not torch.equal(first, second)
    for y in (first, second, second):
        assert_close(torch.autograd.grad(y.sum(), model.weight, retain_graph=True)[0], y.detach())


def test_a_sandbox_that_is_killed_while_it_waits_is_not_missed(client):
    model, x = Noisy(), torch.rand(200) + 1
    y = client.remote(model)(x)
    eventually(lambda: waiting_sandboxes(client))[0].kill()
    y.sum().backward()
    assert_close(model.weight.grad, y.detach())


def test_a_death_on_the_kept_graph_is_not_blamed_on_the_backward_job(client):
    model = DiesAfterWaiting()
    y = client.remote(model)()
    eventually(lambda: waiting_sandboxes(client))
    y.backward()
    assert model.weight.grad == 2


def test_a_hook_finds_the_buffers_as_the_forward_pass_left_them(client):
    model = CountsInHook()
    client.remote(model)().backward()
    assert model.weight.grad == 2 * 11


def test_an_error_on_the_kept_graph_still_has_its_line(client):
    y = client.remote(Root())(torch.zeros(2, requires_grad=True))
    with pytest.raises(gradserve.NonFinite, match=r"x\.sqrt\(\)"):
        y.sum().backward()
