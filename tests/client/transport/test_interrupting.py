"""A caller who gives up takes their job along, and one who is watching sees how far it is."""

import asyncio
import io
import os
import signal
import sys
import threading
import time
import uuid

import pytest
import torch
from torch import nn

import gradserve
from tests.cluster import eventually


class Sleepy(nn.Linear):
    def forward(self, x):
        time.sleep(x.item())
        return super().forward(x)


def naps(*seconds):
    return iter([torch.tensor([[float(it)]]) for it in seconds])


def press_ctrl_c_when(condition):
    threading.Thread(target=lambda: eventually(condition) and os.kill(os.getpid(), signal.SIGINT)).start()


@pytest.fixture
def tag():
    return uuid.uuid4().hex


@pytest.fixture(autouse=True)
def _interruptible():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("progress", "spread"), [(False, None), (True, None), (False, 2)])
def test_ctrl_c_cancels_the_calls_jobs(client, tag, progress, spread):
    """Unwatched, it comes while the job's own request is waiting; watched, in a later one."""
    started = time.monotonic()
    press_ctrl_c_when(lambda: len(client.jobs(tag=tag)) == 1 + (spread or 0) and time.monotonic() > started + 1)
    with gradserve.Client(client.url, progress=progress) as own, pytest.raises(KeyboardInterrupt):
        own.grad(Sleepy(1, 1), naps(60, 60), loss="sum", tags=tag, spread=spread)
    assert [record.status for record in client.jobs(tag=tag)] == ["canceled"] * (1 + (spread or 0))


def test_ctrl_c_leaves_a_submitted_job_running(client):
    job = client.submit("grad", Sleepy(1, 1), naps(60), loss="sum")
    started = time.monotonic()
    press_ctrl_c_when(lambda: time.monotonic() > started + 0.3)
    with pytest.raises(KeyboardInterrupt):
        job.result()
    assert not job.done()
    job.cancel()


def test_cancelling_a_task_cancels_its_job(client, tag):
    async def give_up():
        async with gradserve.AsyncClient(client.url) as own:
            task = asyncio.ensure_future(own.grad(Sleepy(1, 1), naps(60), loss="sum", tags=tag))
            await asyncio.to_thread(eventually, lambda: client.jobs(tag=tag))
            task.cancel()
            await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(give_up())
    assert [record.status for record in client.jobs(tag=tag)] == ["canceled"]


def test_a_long_wait_shows_the_jobs_progress(client, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    with gradserve.Client(client.url, progress=True) as own:
        own.grad(Sleepy(1, 1), naps(0, 2.2, 0), loss="sum")
    assert "grad running" in screen.getvalue()
    assert "1/3 batches" in screen.getvalue()
