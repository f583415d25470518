"""What the pages make of a job's record. The job's own code may have written any of it."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gradserve_common.protocol.errors import ErrorInfo
from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.registry import KINDS, stays_on_service
from gradserve_common.store.queue.views import HEADLINES
from gradserve_service.dashboard.wording import brief, clip, shape_of

MAX_ROWS = 200
MAX_DEPTH = 3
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
        numbers = (f"{name} {brief(record.values[name], 3)}" for name in HEADLINES if name in record.values)
        shapes = (f"{clip(name, 60)} of shape {shape_of(array.shape)}" for name, array in record.tensors.items())
        return next(chain(numbers, shapes), "")

    @property
    def purpose(self) -> str:
        """What its kind computes. A record may be of a kind that this gradserve does not know."""
        kind = KINDS.get(self.record.kind)
        return (inspect.getdoc(kind.request) or "").partition("\n\n")[0] if kind else ""

    @property
    def stays_on_service(self) -> bool:
        return stays_on_service(self.record.kind)

    def meanings(self, names: Iterable[str]) -> dict[str, str]:
        """Of these values or arrays. Of those under one name, such as `grad/…`, the first has it."""
        kind = KINDS.get(self.record.kind)
        untold = {name: field.description or "" for name, field in kind.returns.model_fields.items()} if kind else {}
        return {name: untold.pop(name.partition("/")[0].partition(".")[0], "") for name in names}

    @property
    def warnings(self) -> list[str]:
        """That it has no worker is told as the reason for its wait."""
        told = zip(self.record.warnings, self.record.warning_codes, strict=False)
        return [text for text, code in told if code != "no_worker"]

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
