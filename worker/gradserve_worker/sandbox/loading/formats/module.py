"""The `module` format: a model as the SDK packed it."""

import traceback
from typing import Any

import torch
from torch import nn

from gradserve_common.protocol.errors import JobFailure, warn
from gradserve_common.protocol.files import File
from gradserve_common.protocol.models import ModuleModel
from gradserve_common.wire.modules.missing import missing_library
from gradserve_common.wire.modules.placement import Placement
from gradserve_common.wire.modules.rebuild import Arrival
from gradserve_common.wire.modules.source import Source
from gradserve_common.wire.modules.unpacking import unpack
from gradserve_common.wire.modules.versions import describe, differences, read_versions
from gradserve_curvature import is_out_of_memory
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.checkpoints.shards import read_checkpoint
from gradserve_worker.sandbox.loading.code.forgetting import after_job, declare, register

_WRITTEN_BY_THE_SDK = "The module format is written by the SDK. To send a .py file or an archive, use format 'source'."
_SAME_VERSIONS = "Use the same versions of the libraries on both sides; GET /v1/workers lists the worker's."

# The latest source, by digest: a warm sandbox serves one.
_sources: dict[str | None, Source] = {}
_sent_versions: dict[str, str] = {}  # by the present job's client


def other_versions() -> str:
    """Sentences that name both versions of all that differs between the present job's client and this worker."""
    return describe(differences(_sent_versions))


def unpack_model(job: Job[Any], spec: ModuleModel, placement: Placement) -> tuple[nn.Module, dict[str, Any]]:
    source = _read_source(job, spec.source)
    for filename, text in source.files.items():
        declare(job.host, filename, text)
    tensors = read_checkpoint(job, spec.checkpoint)
    with job.host.open(spec.structure) as file:
        structure = file.read()
    try:
        after_job.callback(_sent_versions.clear)
        _sent_versions.update(read_versions(structure))
        arrival = Arrival(source, tensors, placement, register, undo=after_job)
        unpacked = unpack(structure, arrival)
    except ModuleNotFoundError as error:
        raise missing_library(error, versions=other_versions()) from error
    except Exception as error:
        in_users_code = any(f.f_code.co_filename in source.files for f, _ in traceback.walk_tb(error.__traceback__))
        if in_users_code or isinstance(error, JobFailure | torch.AcceleratorError) or is_out_of_memory(error):
            raise
        raise _unreadable(error) from error
    libraries = differences(_sent_versions)
    libraries.pop("Python", None)  # code travels as text, and means the same
    if libraries:
        warn("other_versions", f"{describe(libraries)} Results follow the worker's version.")
    return unpacked


def _read_source(job: Job[Any], file: File) -> Source:
    if file.blob not in _sources:
        _sources.clear()
        with job.host.open(file) as stream:
            try:
                _sources[file.blob] = Source(stream.read())
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                message = "model.source is not the source of a packed module."
                raise JobFailure("invalid_model", message, _WRITTEN_BY_THE_SDK) from error
    return _sources[file.blob]


def _unreadable(error: Exception) -> JobFailure:
    if isinstance(error, SyntaxError):
        message = f"The worker's Python cannot compile the model's code in {error.filename}: {error.msg}."
        hint = "Use a worker with a newer Python, or avoid that syntax."
    elif isinstance(error, KeyError):
        message = f"The model's structure needs {error}, which is in neither its checkpoint nor its source."
        hint = "Send the structure, source and checkpoint that were packed together."
    elif isinstance(error, AttributeError | ImportError):
        message = f"The model needs something that the worker's libraries lack: {error}."
        hint = _SAME_VERSIONS
    else:
        message = f"model.structure cannot be read: {type(error).__name__}: {error}."
        hint = _SAME_VERSIONS if other_versions() else _WRITTEN_BY_THE_SDK
    return JobFailure("invalid_model", f"{message} {other_versions()}".strip(), hint)
