"""Jobs as a person looks through them: a page at a time, with a count, and with a sweep or a spread as one entry."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

from gradserve_common.protocol.records import JobRecord, Status
from gradserve_common.store.database import Database
from gradserve_common.store.queue.views import to_record

STATUSES: tuple[Status, ...] = get_args(Status)
Counts = dict[Status, int]


@dataclass(frozen=True)
class Entry:
    record: JobRecord  # a brief one. For a sweep, that of the oldest of its jobs that the filters let through.
    parts: Counts | None  # of a sweep's jobs, or a spread's shares
    is_sweep: bool


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    previous_cursor: str | None  # "" for the first page
    next_cursor: str | None
    total: int
    before: int  # how many entries the earlier pages have
    is_exact: bool  # or else `total` and `before` are the least that they can be
    parts: Counts | None  # in a list of parts: of all, whatever the filters


async def listing(
    database: Database, tenant: str, filters: Mapping[str, str], limit: int, cursor: str = "", *, parts_of: str = ""
) -> Listing:
    """Newest first. The parts of a sweep or of a job with `spread`, named by its id, come oldest first."""
    fields = sorted(filters, key=lambda field: field != "status")
    indexes = [f"{field}:{filters[field]}" for field in fields] or ["all"]
    found, previous, following, total, before, is_exact, parts = await database.run(
        "entries", tenant, parts_of, cursor, limit, " ".join(STATUSES), *indexes
    )
    entries = [Entry(to_record(view), _counts(counts), bool(is_sweep)) for view, counts, is_sweep in found]
    return Listing(
        entries, previous, following, max(total, before + len(entries)), before, bool(is_exact), _counts(parts)
    )


def _counts(counts: list[int] | None) -> Counts | None:
    return dict(zip(STATUSES, counts, strict=True)) if counts else None
