"""The commands about jobs that have been sent."""

import json
from typing import Annotated, Any

from typer import Option

import gradserve
from gradserve.cli.options import JobId, Json, Out, PlotFile, Url
from gradserve_common.protocol.text import plain


def jobs(
    status: Annotated[str | None, Option(help="queued, running, succeeded, failed or canceled.")] = None,
    kind: str | None = None,
    tag: str | None = None,
    limit: Annotated[int, Option(min=1)] = 20,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """List your jobs, newest first."""
    from gradserve.cli.display import show_records

    filters: dict[str, Any] = {"status": status, "kind": kind, "tag": tag}
    with gradserve.Client(url) as client:
        show_records(client.jobs(**filters, limit=limit, brief=not as_json), as_json)


def show(
    job: JobId,
    request: Annotated[bool, Option("--request", help="Print what the job was asked, as JSON.")] = False,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Show a job's record."""
    from gradserve.cli.display import show_failure, show_record

    with gradserve.Client(url) as client:
        if request:
            print(json.dumps(client.job(job).request, indent=2))
            return
        record = client.job(job).record
    show_record(record, as_json)
    if not as_json:
        show_failure(record)


def wait(job: JobId, out: Out = None, plot: PlotFile = None, as_json: Json = False, url: Url = None) -> None:
    """Wait for a job to end. Exits 1 unless it succeeds."""
    from gradserve.cli.display import follow

    with gradserve.Client(url) as client:
        follow(client.job(job), out, plot, as_json, cancel_if_interrupted=False)


def logs(job: JobId, url: Url = None) -> None:
    """Show what a job has printed."""
    with gradserve.Client(url) as client:
        print(plain(client.job(job).logs()), end="")


def cancel(job: JobId, url: Url = None) -> None:
    """Stop a job."""
    with gradserve.Client(url) as client:
        handle = client.job(job)
        print(f"Job {job} is canceled." if handle.cancel() else f"Job {job} had already {handle.status}.")
