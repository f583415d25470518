"""Looks at a slot's processes from outside, since a job with no code cannot say which it ran in."""

import os
import time
from contextlib import suppress

import psutil

from tests.cluster import eventually, is_running
from tests.worker.faults import BATCH, Sound


class SaysItsParent(Sound):
    def act(self):
        print(os.getppid())


def zygote_of(client):
    result = client.grad(SaysItsParent(), BATCH, loss="cross_entropy", isolation="fresh")
    return psutil.Process(int(client.job(result.id).logs()))


def at_rest(zygote):
    """Its children, once none is starting, cleaning up or ending, each with how often it has been run."""

    def look():
        with suppress(psutil.NoSuchProcess):
            runs = {child: child.num_ctx_switches() for child in zygote.children()}
            if {process.status() for process in (zygote, *runs)} <= {psutil.STATUS_SLEEPING, psutil.STATUS_STOPPED}:
                return [runs]
        return None

    def two_looks_agree():
        first = look()
        time.sleep(0.1)
        return first == look() and first

    return eventually(two_looks_agree, within=90)[0]


def processes_ended_by(client, job):
    """How many of the slot's sandboxes are gone after more such jobs than it has spares."""
    zygote = zygote_of(client)
    job()
    before = at_rest(zygote)
    for _ in range(6):
        job()
    return sum(not is_running(process) for process in before)
