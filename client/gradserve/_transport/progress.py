"""Progress bars, for whatever takes a while when someone is watching."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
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
        if self._bar is None:
            return
        unit, status = record.progress.unit, "running" if record.status == "running" else "queued"
        self._bar.total = record.progress.total or None
        self._bar.bar_format = COUNTED if self._bar.total else UNCOUNTED
        self._bar.unit = unit if unit.replace(" ", "").isalpha() else ""  # a job's code can write it
        self._bar.set_description_str(f"{record.kind} {status}", refresh=False)
        self.reach(record.progress.done)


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
