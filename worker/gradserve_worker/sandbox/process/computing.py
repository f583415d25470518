"""From a request to its result file, and the warnings on the way."""

import importlib
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import torch

from gradserve_common.protocol.errors import JobFailure, JobWarning
from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.plots import write_plot
from gradserve_common.protocol.registry import JOB_REQUEST
from gradserve_common.protocol.saved import write_record
from gradserve_common.wire import tensors
from gradserve_common.wire.calls.call import ModelCall
from gradserve_curvature import CurvatureError, CurvatureWarning
from gradserve_curvature.hosting import Division, Spill
from gradserve_layers import ConvergenceWarning
from gradserve_worker.memory import MIB
from gradserve_worker.messages import Run
from gradserve_worker.sandbox import jobs
from gradserve_worker.sandbox.device import seed
from gradserve_worker.sandbox.faults.file_limit import limited_files
from gradserve_worker.sandbox.faults.sendable import printable
from gradserve_worker.sandbox.job import Host, Job, Outcome
from gradserve_worker.sandbox.loading.files.mapped import released_in_steps
from gradserve_worker.sandbox.passes.layer_reports import take_residuals
from gradserve_worker.sandbox.passes.panels import deq_convergence
from gradserve_worker.sandbox.passes.pieces import refuse_spent_pieces
from gradserve_worker.sandbox.process.variables import variables_of
from gradserve_worker.sandbox.sharing.divisions import PartDone, among_jobs, among_ranks
from gradserve_worker.sandbox.sharing.gang import Gang
from gradserve_worker.sandbox.sharing.journal import JobJournal

MAX_WARNINGS, MAX_WARNING_CHARACTERS = 50, 2000
OUR_WARNINGS = (JobWarning, CurvatureWarning, ConvergenceWarning)


def run_job(
    text: str,
    device: torch.device,
    host: Host,
    result: BinaryIO,
    run: Run | None = None,
    gang: Gang | None = None,
    kept_call: ModelCall | None = None,
) -> Outcome:
    request = JOB_REQUEST.validate_json(text)
    random.seed(request.seed)
    np.random.seed([request.seed % 2**32, request.seed >> 32])
    seed(device, request.seed)
    kind = importlib.import_module(f"{jobs.__name__}.{request.kind}")
    with variables_of(request), limited_files(run):  # the result is no scratch file
        job = Job(request, device, host) if run is None else _job(request, device, host, run, gang)
        job = replace(job, may_keep_call=run is not None and run.may_keep_call, kept_call=kept_call)
        if run is not None and run.failed_pieces:  # before the model is built, since that may be what does not fit
            refuse_spent_pieces(job, run.failed_pieces)
        try:
            outcome: Outcome = kind.run(job)
        except PartDone as part:
            outcome = part.outcome
        except (CurvatureError, JobFailure) as error:
            _count_from_first(error, job)
            raise
    if gang is not None and not gang.is_leader:
        return Outcome()
    solves = deq_convergence(take_residuals(outcome.values.get("reports") or {}))
    said = {"warnings": list(host.warnings), "warning_codes": list(host.warnings.values())}
    record = write_record({"kind": request.kind, "values": outcome.values, **said})
    tensors.write(outcome.tensors, result, write_plot(outcome.panels + solves), record=record, cut=released_in_steps)
    return outcome


def _job(request: Request, device: torch.device, host: Host, run: Run, gang: Gang | None) -> Job[Request]:
    spill = Spill(host.scratch, run.spill_mib * MIB) if run.spill_mib else None
    memory_bytes, journal = (
        (run.device_memory_mib or run.memory_mib) * MIB,
        JobJournal(request, device, host, run, spill),
    )
    job = Job(request, device, host, run.pieces, memory_bytes, run.keep_graphs, spill, division=Division(journal))
    if gang is not None:
        return among_ranks(job, gang)
    return job if run.spread is None else among_jobs(job, run.spread, journal)


def _count_from_first(error: CurvatureError | JobFailure, job: Job[Request]) -> None:
    """A share counts its own batches from 0."""
    if job.share is not None and (first := job.share.batches.start) and isinstance(error.details.get("batch"), int):
        error.details["batch"] += first
        error.message += (
            f" (That counts from the first of this share. Among all the batches, it is {error.details['batch']}.)"
        )


@contextmanager
def collected_warnings() -> Iterator[dict[str, str]]:
    """Each one's code, by its text."""
    said: dict[str, str] = {}

    def collect(message: Warning | str, *_: object, **__: object) -> None:
        code = message.code if isinstance(message, OUR_WARNINGS) else "model_warning"
        if len(said) < MAX_WARNINGS:
            said[printable(str(message), MAX_WARNING_CHARACTERS)] = code

    with warnings.catch_warnings():
        warnings.showwarning = collect
        yield said
