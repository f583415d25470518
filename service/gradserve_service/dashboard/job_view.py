"""What the pages make of a job's record and log. The job's own code may have written any of it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gradserve_common.protocol.errors import ErrorInfo
from gradserve_common.protocol.records import JobRecord
from gradserve_common.store.buckets.bucket import Bucket, log_key
from gradserve_common.store.errors import BucketDown
from gradserve_common.store.queue.views import HEADLINES
from gradserve_service.dashboard.wording import brief, clip

MAX_ROWS = 200
MAX_DEPTH = 3
LOG_BYTES = 32 * 1024
WHOLE_LOG_BYTES = 4 * 1024 * 1024
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
FINDINGS = TypeAdapter(list[ErrorInfo])


@dataclass(frozen=True)
class JobView:
    record: JobRecord

    @property
    def seconds(self) -> float | None:
        """For how long it ran, or has run so far."""
        record = self.record
        if record.started_at is None or record.status == "queued":
            return None
        return record.stats.run_s or ((record.ended_at or datetime.now(UTC)) - record.started_at).total_seconds()

    @property
    def findings(self) -> list[ErrorInfo] | None:
        """None unless it is a check's, with findings that have the shape of errors."""
        if self.record.kind == "check":
            with suppress(KeyError, ValidationError):
                return FINDINGS.validate_python(self.record.values["findings"])
        return None

    @property
    def headline(self) -> str:
        """The outcome in a few words."""
        record = self.record
        if record.error and record.status == "failed":
            return f"{record.error.code}: {record.error.message}"
        if (findings := self.findings) is not None:
            return f"{len(findings) or 'no'} finding{'' if len(findings) == 1 else 's'}"
        return next((f"{name} {brief(record.values[name], 3)}" for name in HEADLINES if name in record.values), "")

    @property
    def values(self) -> "Rows":
        apart = () if self.findings is None else ("findings",)
        return rows({name: value for name, value in self.record.values.items() if name not in apart})

    @property
    def is_live(self) -> bool:
        """The log of a canceled job arrives a little after its end."""
        return self.record.ended_at is None or (datetime.now(UTC) - self.record.ended_at).total_seconds() < 5


@dataclass(frozen=True)
class Rows:
    shown: list[tuple[str, str]]
    has_more: bool


def rows(values: Mapping[str, Any], most: int = MAX_ROWS) -> Rows:
    """Nested values under dotted names."""
    found = list(islice(_flatten(values, "", MAX_DEPTH), most + 1))
    return Rows(found[:most], len(found) > most)


def _flatten(values: Mapping[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        name = clip(prefix + key, 160)
        if isinstance(value, dict) and depth > 1:
            yield from _flatten(value, f"{name}.", depth - 1)
        else:
            yield name, brief(value)


@dataclass(frozen=True)
class Log:
    text: str
    is_cut: bool


async def read_log(bucket: Bucket, tenant: str, record: JobRecord, most: int = LOG_BYTES) -> Log | None:
    """Its end, as a terminal would have left it. None while the blob storage is away."""
    kept, total = b"", 0
    try:
        async for piece in await bucket.stream(log_key(tenant, record.id, record.attempts), None):
            kept, total = (kept + piece)[-most:], total + len(piece)
    except FileNotFoundError:
        pass
    except BucketDown:
        return None
    lines = COLOUR.sub("", kept.decode(errors="replace")).split("\n")
    return Log("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines), total > most)
