"""A job that goes on only when its test says, so that no test has to act within a moment."""

import os
import signal
import time
from contextlib import suppress

from tests.cluster import eventually
from tests.worker.faults import Sound

RELEASE = signal.SIGWINCH  # which a sandbox has no use for, and any other process ignores


def hold():
    """In a job's code. Its log says that it has got here."""
    heard, deadline = [], time.monotonic() + 90
    signal.signal(RELEASE, lambda *_: heard.append(True))
    print("held in", os.getpid(), flush=True)
    while not heard:
        assert time.monotonic() < deadline, "the test never released its job"
        time.sleep(0.01)


class Held(Sound):
    def act(self):
        hold()


def release(job):
    """Lets each of its attempts go on, and returns once it has ended."""

    def has_ended():
        if words := job.logs().split():
            with suppress(ProcessLookupError):
                os.kill(int(words[-1]), RELEASE)
        return job.done()

    eventually(has_ended, within=90)
