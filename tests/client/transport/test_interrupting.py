"""A caller who gives up takes their job along, and one who is watching sees how far it is."""

import asyncio
import io
import os
import signal
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gradserve
from gradserve._transport import flows
from tests.cluster import eventually
from tests.worker.holding import hold, release


class Sleepy(nn.Linear):
    def forward(self, x):
        time.sleep(x.item())
        return super().forward(x)


class HeldAtOne(nn.Linear):
    def forward(self, x):
        if x.item() == 1:
            hold()
        return super().forward(x)


def naps(*seconds):
    return iter([torch.tensor([[float(it)]]) for it in seconds])


def press_ctrl_c_when(condition):
    threading.Thread(target=lambda: eventually(condition) and os.kill(os.getpid(), signal.SIGINT)).start()


@pytest.fixture
def tag():
    return uuid.uuid4().hex


@pytest.fixture(autouse=True)
def _interruptible(monkeypatch):
    monkeypatch.setattr(flows, "CANCEL_SECONDS", 60)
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
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012  # anywhere else, it would end the whole run
        press_ctrl_c_when(lambda: time.monotonic() > started + 0.3)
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


def test_a_long_wait_shows_the_jobs_progress(client, tag, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    with gradserve.Client(client.url, progress=True) as own, ThreadPoolExecutor() as pool:
        calling = pool.submit(own.grad, HeldAtOne(1, 1), naps(0, 1, 0), loss="sum", tags=tag)
        try:
            eventually(lambda: "1/3 batches" in screen.getvalue())
        finally:
            release(client.job(client.jobs(tag=tag)[0].id))
        calling.result()
    assert "grad running" in screen.getvalue()
