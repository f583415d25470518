"""Looks at a slot's processes from outside, since a job with no code cannot say which it ran in."""

import os
import time

import psutil

from tests.cluster import is_running
from tests.worker.faults import BATCH, Sound


class SaysItsParent(Sound):
    def act(self):
        print(os.getppid())


def zygote_of(client):
    result = client.grad(SaysItsParent(), BATCH, loss="cross_entropy", isolation="fresh")
    return psutil.Process(int(client.job(result.id).logs()))


def processes_ended_by(client, job):
    """How many of the slot's sandboxes are gone after more such jobs than it has spares."""
    zygote = zygote_of(client)
    job()
    time.sleep(0.5)  # for those that were already ending
    before = [process for process in zygote.children() if is_running(process)]
    for _ in range(6):
        job()
    return sum(not is_running(process) for process in before)
