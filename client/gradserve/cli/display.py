"""How records, progress and errors look in a terminal. Results go to standard output, and the rest to errors."""

import json
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradserve._client import Job
from gradserve._results.plot import format_of
from gradserve._results.summary import findings, rows
from gradserve._transport.flows import picture, raise_unless_succeeded
from gradserve._transport.progress import job_meter
from gradserve.errors import GradserveError, RequestError, job_error
from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.text import plain

REFRESH_SECONDS = 0.2
OTHER_FORMATS = {".pt", ".pth", ".bin", ".ckpt", ".pkl", ".npy", ".npz"}
COLOURS = {"succeeded": "green", "failed": "red", "running": "cyan"}

output = Console(markup=False, highlight=False, emoji=False)
messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def busy(what: str) -> AbstractContextManager[object]:
    return messages.status(what)


def follow(job: Job, out: Path | None, plot: Path | None, as_json: bool, *, cancel_if_interrupted: bool) -> None:
    """Show a job's progress until it ends, then its record. Raises its error."""
    try:
        record = _watch(job)
    except KeyboardInterrupt:
        canceled = cancel_if_interrupted and job.cancel()
        messages.print(f"Job {job.id} {'is canceled' if canceled else 'is left as it is'}.")
        raise
    show_record(record, as_json)
    raise_unless_succeeded(record)
    if out is not None:
        with _saving(job, "--out", out):
            job.save(out)
        if out.suffix.lower() in OTHER_FORMATS:
            advice = "Read it with gradserve.load or safetensors.torch.load_file, not torch.load or numpy.load."
            messages.print(f"Warning: {out} is a safetensors file, whatever its name. {advice}", style="yellow")
    if plot is not None:
        with _saving(job, "--plot", plot):
            plot.write_bytes(job._drive(picture(job._api, job.id, format_of(plot))))


@contextmanager
def _saving(job: Job, option: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = f"`gradserve wait {job.id} {option} FILE` saves it elsewhere."
        raise RequestError(f"Cannot write {path}: {error.strerror}. {advice}") from None
    messages.print(f"Saved {path}")


def _watch(job: Job) -> JobRecord:
    said: set[str] = set()
    with job_meter(shown=messages.is_terminal) as meter:
        while not (record := job.record).ended:
            for warning in set(record.warnings) - said:
                meter.clear()
                messages.print(f"Warning: {plain(warning)}", style="yellow")
                said.add(warning)
            meter.follow(record)
            time.sleep(REFRESH_SECONDS)
    return record


def show_record(record: JobRecord, as_json: bool) -> None:
    if as_json:
        print(json.dumps(record.model_dump(mode="json"), indent=2))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_column(overflow="fold")
    for row in rows(record):
        table.add_row(*row)
    output.print(Text.assemble(f"{record.kind} job {record.id} ", _status(record)), table)
    for code, words in findings(record):
        output.print(Text.assemble("\n", (f"{code}: ", "bold red"), words), soft_wrap=True)


def show_records(records: list[JobRecord], as_json: bool) -> None:
    if as_json:
        print(json.dumps([record.model_dump(mode="json") for record in records], indent=2))
        return
    table = Table(box=None, pad_edge=False)
    for heading in ("id", "kind", "status", "created", "tags"):
        table.add_column(heading, no_wrap=heading == "id")
    for record in records:
        created = f"{record.created_at.astimezone():%m-%d %H:%M:%S}"
        table.add_row(record.id, record.kind, _status(record), created, plain(", ".join(record.tags)))
    output.print(table if records else "No jobs.")


def show_failure(record: JobRecord) -> None:
    if record.error is not None:
        error = job_error(record.id, record.error.model_dump())
        output.print(plain(f"{error.traceback or ''}\n{error}"), soft_wrap=True)


def show_error(error: GradserveError) -> None:
    messages.print(Text.assemble((f"{plain(error.code)}: ", "bold red"), plain(str(error))))


def _status(record: JobRecord) -> Text:
    code = f" ({plain(record.error.code)})" if record.error else ""
    return Text(record.status + code, COLOURS.get(record.status, ""))
