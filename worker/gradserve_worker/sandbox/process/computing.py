"""From a request to its result file, and the warnings on the way."""

import importlib
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import torch

from gradserve_common.protocol.errors import JobWarning
from gradserve_common.protocol.plots import write_plot
from gradserve_common.protocol.registry import JOB_REQUEST
from gradserve_common.wire import tensors
from gradserve_curvature import CurvatureWarning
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

MAX_WARNINGS, MAX_WARNING_CHARACTERS = 50, 2000
OUR_WARNINGS = (JobWarning, CurvatureWarning, ConvergenceWarning)


def run_job(text: str, device: torch.device, host: Host, result: BinaryIO, run: Run | None = None) -> Outcome:
    request = JOB_REQUEST.validate_json(text)
    random.seed(request.seed)
    np.random.seed([request.seed % 2**32, request.seed >> 32])
    seed(device, request.seed)
    kind = importlib.import_module(f"{jobs.__name__}.{request.kind}")
    job = Job(request, device, host)
    if run is not None:
        memory_bytes = (run.device_memory_mib or run.memory_mib) * MIB
        job = Job(request, device, host, run.pieces, memory_bytes, run.keep_graphs)
    with variables_of(request), limited_files(run):  # the result is no scratch file
        if run is not None and run.failed_pieces:  # before the model is built, since that may be what does not fit
            refuse_spent_pieces(job, run.failed_pieces)
        outcome: Outcome = kind.run(job)
    solves = deq_convergence(take_residuals(outcome.values.get("reports") or {}))
    tensors.write(outcome.tensors, result, write_plot(outcome.panels + solves), cut=released_in_steps)
    return outcome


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
