"""From a job's fields in Redis to its record.

A record is kept as several fields, so that no script has to rewrite JSON (Lua would round its numbers).
"""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, Field

from gradserve_common.protocol.errors import ErrorInfo, Refusal
from gradserve_common.protocol.records import JobRecord, Stats, TensorInfo

VERSION = "1"
# The first that a job has stands for it in a list.
HEADLINES = ("eigenvalues", "trace", "log_marginal_likelihood", "min_loss", "loss", "samples")
BRIEF_CHARACTERS = 300


class Ending(BaseModel):
    """The part of a record that an attempt writes when it ends."""

    values: dict[str, Any] = Field(default_factory=dict)
    tensors: dict[str, TensorInfo] = Field(default_factory=dict)
    result_bytes: int = 0
    result_digest: str | None = None
    has_plot: bool = False
    warnings: list[str] = Field(default_factory=list)
    warning_codes: list[str] = Field(default_factory=list)
    stats: Stats = Field(default_factory=Stats)
    error: ErrorInfo | None = None

    def add_warnings(self, codes_by_text: Mapping[str, str]) -> None:
        self.warnings += codes_by_text.keys()
        self.warning_codes += codes_by_text.values()

    def brief(self) -> "Ending":
        """What a list of jobs shows. It keeps the number of the warnings and the findings."""
        values = {name: self.values[name] for name in HEADLINES if name in self.values}
        if isinstance(findings := self.values.get("findings"), list):
            values["findings"] = [{"code": "", "message": ""}] * len(findings)
        warnings = [text[:BRIEF_CHARACTERS] if at == 0 else "" for at, text in enumerate(self.warnings)]
        error = self.error and ErrorInfo(code=self.error.code, message=self.error.message[:BRIEF_CHARACTERS])
        return self.model_copy(update={"values": values, "tensors": {}, "warnings": warnings, "error": error})


def to_record(view: list[Any]) -> JobRecord:
    """`view` is what the function of that name in `lua/prelude.lua` answers."""
    version, head, status, attempts, created, started, ended, progress, outcome, pool, prospect = view
    if version != VERSION:
        raise Refusal("unavailable", f"This record has version {version}, from a newer gradserve. Upgrade the service.")
    fields = json.loads(head) | json.loads(outcome or "{}")
    if progress:
        fields["progress"] = json.loads(progress)
    record = JobRecord(
        **fields,
        status=status,
        attempts=attempts,
        created_at=_time(created),
        started_at=_time(started) if started else None,
        ended_at=_time(ended) if ended else None,
    )
    if started:
        record.stats.queued_s = round(float(started) - float(created), 6)
    if prospect != 1:
        record.warning_codes.append("no_worker")
        record.warnings.append(_no_worker(pool, prospect))
    return record


def _no_worker(pool: str, prospect: str | int) -> str:
    if isinstance(prospect, str):
        return f"No live worker takes {pool} jobs, so this job waits for one. A slot is out of service: {prospect}"
    if prospect:
        return f"No live worker has {-prospect} {pool} devices, so this job waits for one. Or send it with fewer."
    return (
        f"No live worker has a {pool} device, so this job waits for one. "
        f"Start one with `gradserve worker --device {pool}`, or cancel the job and send it with another device."
    )


def _time(seconds: str) -> datetime:
    return datetime.fromtimestamp(float(seconds), UTC)
