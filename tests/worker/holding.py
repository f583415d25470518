"""Holds a job in its sandbox until the test lets it go, so that a test need not act within the time of a sleep."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from tests.cluster import eventually
from tests.worker.faults import Sound

MOST_SECONDS = 120  # so that a test that fails does not keep the slot for ever


def hold():
    """In the job. The last word that it prints is its process id."""
    print(f"\nheld in {Path.cwd()} as {os.getpid()}")
    deadline = time.monotonic() + MOST_SECONDS
    while not Path("go").exists():
        assert time.monotonic() < deadline, "the test never let this job go"
        time.sleep(0.02)


class Held(Sound):
    def act(self):
        hold()


def is_held(job):
    return "\nheld in " in job.logs()


def let_go(log):
    """The attempt that printed this, if it is held."""
    for scratch in re.findall(r"^held in (.+) as \d+$", log, re.MULTILINE):
        with suppress(FileNotFoundError):  # its sandbox has ended
            Path(scratch, "go").touch()


def release(job):
    """Lets each of its attempts go on, and returns once it has ended."""

    def has_ended():
        let_go(job.logs())
        return job.done()

    eventually(has_ended, within=90)
