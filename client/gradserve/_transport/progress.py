"""Progress bars, for whatever takes a while when someone is watching."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from gradserve_common.protocol.records import JobRecord

if TYPE_CHECKING:
    from tqdm import tqdm

DELAY_SECONDS = 0.5
COUNTED, UNCOUNTED = "{desc} |{bar:20}| {n}/{total} {unit} [{elapsed}]", "{desc} [{elapsed}]"


def is_watched() -> bool:
    """Whether errors go to a terminal or a notebook."""
    stream = sys.stderr
    return type(stream).__module__.startswith("ipykernel") or (hasattr(stream, "isatty") and stream.isatty())


class Meter:
    """Does nothing where there is no bar."""

    def __init__(self, bar: "tqdm[Any] | None") -> None:
        self._bar = bar

    def reach(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def clear(self) -> None:
        """Make way for a line of text. The bar comes back with its next step."""
        if self._bar is not None:
            self._bar.clear()

    def follow(self, record: JobRecord) -> None:
        progress, status = record.progress, "running" if record.status == "running" else "queued"
        self.count(f"{record.kind} {status}", progress.done, progress.total, progress.unit)

    def count(self, label: str, done: int, total: int | None, unit: str) -> None:
        if self._bar is None:
            return
        self._bar.total = total or None
        self._bar.bar_format = COUNTED if self._bar.total else UNCOUNTED
        self._bar.unit = unit if unit.replace(" ", "").isalpha() else ""  # a job's code can write it
        self._bar.set_description_str(label, refresh=False)
        self.reach(done)


class JobsBar:
    """One bar for all the jobs that a client waits for. A job alone shows its own progress, and several are counted."""

    def __init__(self) -> None:
        self._lock, self._closing = threading.Lock(), ExitStack()
        self._meter: Meter | None = None
        self._done = self._total = 0

    @property
    def is_shared(self) -> bool:
        return self._total > 1

    @contextmanager
    def counting(self, jobs: int = 1) -> Iterator[Callable[[], None]]:
        """Gives a function to call as each ends. Those that are left count as ended with the block."""
        left = jobs

        def end_one() -> None:
            nonlocal left
            with self._lock:
                left, self._done = left - 1, self._done + 1

        with self._lock:
            self._total += jobs
        try:
            yield end_one
        finally:
            with self._lock:
                self._done += left
                if self._done == self._total:
                    self._closing.close()
                    self._meter, self._done, self._total = None, 0, 0

    def show(self, record: JobRecord) -> None:
        with self._lock:
            self._meter = self._meter or self._closing.enter_context(job_meter(shown=True))
            if self.is_shared:
                self._meter.count(record.kind, self._done, self._total, "jobs")
            else:
                self._meter.follow(record)


def byte_meter(label: str, total: int, *, shown: bool) -> AbstractContextManager[Meter]:
    return _meter(shown, desc=label, total=total, unit="B", unit_scale=True)


def job_meter(*, shown: bool) -> AbstractContextManager[Meter]:
    return _meter(shown, bar_format=UNCOUNTED, miniters=0)


@contextmanager
def _meter(shown: bool, **looks: Any) -> Iterator[Meter]:
    if not shown:
        yield Meter(None)
        return
    from tqdm import tqdm

    # A terminal may report no rows, and tqdm would then show nothing.
    with tqdm(delay=DELAY_SECONDS, leave=False, nrows=20, **looks) as bar:
        yield Meter(bar)
