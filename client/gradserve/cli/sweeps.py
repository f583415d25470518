"""`gradserve run --checkpoints`: shows a sweep, and saves it."""

import json
import warnings
from pathlib import Path
from typing import Any

from gradserve._client import Client
from gradserve._results.sweep import Sweep
from gradserve._results.writing import whole_or_absent
from gradserve.cli.display import messages, output
from gradserve.errors import GradserveError, JobError, RequestError
from gradserve_common.protocol.registry import stays_on_service
from gradserve_common.protocol.text import plain


def run_sweep(client: Client, kind: str, fields: dict[str, Any], as_json: bool) -> Sweep:
    with warnings.catch_warnings(action="default"):
        warnings.showwarning = lambda text, *_, **__: messages.print(f"Warning: {plain(str(text))}", style="yellow")
        sweep = client.sweep(kind, **fields)
    if as_json:
        print(json.dumps([_entry(name, outcome) for name, outcome in zip(sweep.names, sweep, strict=True)], indent=2))
    else:
        output.print(str(sweep), soft_wrap=True)
    return sweep


def _entry(name: str, outcome: Any) -> dict[str, Any]:
    if isinstance(outcome, GradserveError):
        return {"checkpoint": name, "status": "failed", "error": {"code": outcome.code, "message": str(outcome)}}
    return {"checkpoint": name, **outcome.record.model_dump(mode="json", exclude={"result"})}


def save_sweep(client: Client, sweep: Sweep, out: Path | None, plot: Path | None, summed: Path | None) -> None:
    """Raises if any checkpoint failed, once the others are saved."""
    try:
        if out is not None:
            out.mkdir(exist_ok=True)
            for name, result in sweep.results.items():
                file = out / f"{name}.result.safetensors"
                (client.job(result.id) if stays_on_service(sweep.kind) else result).save(file)
            messages.print(f"Saved {len(sweep.results)} results in {out}")
        if plot is not None:
            sweep.plot(plot)
            messages.print(f"Saved {plot}")
        if summed is not None and not sweep.errors:
            from gradserve_common.wire import tensors

            with whole_or_absent(summed) as stream:
                tensors.write({"scores": sweep.sum_scores()}, stream)
            messages.print(f"Saved {summed}")
    except OSError as error:
        raise RequestError(f"Cannot write {error.filename}: {error.strerror}.") from None
    if sweep.errors:
        first = next(iter(sweep.errors.values()))
        where, hint = (first.where, first.hint) if isinstance(first, JobError) else (None, None)
        raise JobError(
            f"{len(sweep.errors)} of {len(sweep)} checkpoints failed.", code=first.code, where=where, hint=hint
        )
