"""How many threads a job should have, from how its threads have fared.

Each parallel operation ends when its last thread does. One that must wait for a core holds up the rest for a time
slice, some milliseconds. That is nothing to a large operation, and a hundred times the length of a small one.
"""

from typing import NamedTuple

from gradserve_worker.cores import NEARLY

TOLERATED_WAITING = 0.2  # of the time
MOST_LOST_SECONDS = 0.008  # beyond that: a burst of other work passes, and changes nothing
SMALL_OPERATION_SECONDS = 0.003  # of running, between two sleeps of a thread
LEAST_PATIENCE_SECONDS, MOST_PATIENCE_SECONDS = 0.1, 3.2
LEAST_SECONDS_TO_A_TRIAL, MOST_SECONDS_TO_A_TRIAL, SECONDS_TO_A_TRIAL_PER_SECOND_LOST = 1.0, 16.0, 30


class Usage(NamedTuple):
    """Of a stretch of time."""

    seconds: float
    ran: float  # the seconds of all threads
    waited: float  # for a core, by the thread that waited longest
    sleeps: int
    idle_cores: float | None = None


class Crowding:
    def __init__(self, threads: int, most: int) -> None:
        self.threads, self._most = threads, most
        self._lost = self._age = 0.0  # the age of the present number
        self._patience, self._trial_after = LEAST_PATIENCE_SECONDS, LEAST_SECONDS_TO_A_TRIAL
        self._grew_into_idle_cores = self._is_a_trial = False

    @property
    def is_in_doubt(self) -> bool:
        return self._lost > 0

    def note(self, usage: Usage) -> None:
        self._age += usage.seconds
        is_held_up = self.threads > 1 and usage.ran < usage.sleeps * SMALL_OPERATION_SECONDS
        self._lost = max(0.0, self._lost + (usage.waited if is_held_up else 0) - TOLERATED_WAITING * usage.seconds)
        running = usage.ran / usage.seconds
        if self._lost > MOST_LOST_SECONDS:
            # Cores can look idle and still be denied to us, as under a container's quota.
            was_misled = self._grew_into_idle_cores and self._age < LEAST_SECONDS_TO_A_TRIAL
            self._patience = min(2 * self._patience, MOST_PATIENCE_SECONDS) if was_misled else LEAST_PATIENCE_SECONDS
            least = (
                min(2 * self._trial_after, MOST_SECONDS_TO_A_TRIAL) if self._is_a_trial else LEAST_SECONDS_TO_A_TRIAL
            )
            self._trial_after = max(least, SECONDS_TO_A_TRIAL_PER_SECOND_LOST * self._lost)
            self._change(min(self.threads // 2, int(running)))
        elif self.threads < self._most and not self.is_in_doubt and self._age >= self._patience:
            free = 0 if usage.idle_cores is None else int(usage.idle_cores + min(running, self.threads) + NEARLY)
            if free > self.threads:
                self._change(free, into_idle_cores=True)
            elif self._age >= self._trial_after:  # its operations may now be large enough to gain on busy cores
                self._change(2 * self.threads, as_a_trial=True)

    def _change(self, threads: int, *, into_idle_cores: bool = False, as_a_trial: bool = False) -> None:
        self.threads = max(1, min(threads, self._most))
        self._grew_into_idle_cores, self._is_a_trial = into_idle_cores, as_a_trial
        self._lost = self._age = 0.0
