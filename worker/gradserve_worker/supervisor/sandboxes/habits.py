"""What a job is likely to need, going by the last one like it. A wrong guess costs time, and changes no answer."""

import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from gradserve_worker.messages import Done

MAX_REMEMBERED = 256
SLOW_IMPORT_SECONDS = 0.01  # a nursery that would save less is not worth its memory
VARYING = re.compile(r'sha256:[0-9a-f]{64}|"seed":\d+')


class Likeness(NamedTuple):
    tenant: str
    code: tuple[str, ...]  # the digests of its files
    model: Hashable = None  # the same code may come with models of other libraries


def model_likeness(model: str, blob_sizes: Mapping[str, int]) -> int:
    """Of a model's JSON, with no seed and only the sizes of its files: training changes no more than that."""
    return hash(VARYING.sub(lambda found: str(blob_sizes.get(found[0])), model))


class Habit(NamedTuple):
    has_own_code: bool = False
    imports: tuple[str, ...] = ()


class Habits:
    def __init__(self) -> None:
        self._known: dict[Likeness, Habit] = {}

    def of(self, job: Likeness) -> Habit:
        return self._known.get(job) or self._known.get(job._replace(model=None)) or Habit()

    def learn(self, job: Likeness, done: Done, *, has_own_code: bool, had_ahead: tuple[str, ...]) -> None:
        imports = self.of(job).imports
        if done.imports and done.imports.seconds > SLOW_IMPORT_SECONDS:
            imports = tuple(done.imports.names)
        elif done.imports and done.error is None and not had_ahead:  # one that failed may not have come to them
            imports = ()
        habit = Habit(has_own_code, imports if has_own_code else ())
        for key in (job, job._replace(model=None)):
            self._known.pop(key, None)
            self._known[key] = habit
        while len(self._known) > MAX_REMEMBERED:
            del self._known[next(iter(self._known))]
