"""A result from its file."""

import json
import mmap
from datetime import UTC, datetime
from os import PathLike, fstat
from pathlib import Path
from typing import Any

from gradserve._results import RESULT_TYPES
from gradserve._results.base import Result
from gradserve.errors import RequestError
from gradserve_common.protocol.records import JobRecord, TensorInfo
from gradserve_common.protocol.saved import RECORD_KEY, RECORD_VERSION
from gradserve_common.protocol.tensorfile import TensorFileError, read_header


def load(path: str | PathLike[str]) -> Result:
    """A saved result, with its values, tensors, warnings and plot. It needs no service, and runs nothing in the file.

    Args:
        path: What `result.save`, `job.save` or `--out` wrote, or a job's result as HTTP gave it.

    Examples:
        >>> client.trace(model, data, loss="mse").save("trace.safetensors")
        >>> gradserve.load("trace.safetensors").trace
    """
    from gradserve_common.wire import tensors

    try:
        with Path(path).expanduser().open("rb") as file:
            status = fstat(file.fileno())
            content = mmap.mmap(-1, max(1, status.st_size), access=mmap.ACCESS_COPY)  # the file may be written again
            file.readinto(content)
        header = read_header(memoryview(content))
        tree, plot = tensors.decode_with_plot(content)
        if not isinstance(tree, dict):
            raise TensorFileError("it does not hold tensors by name")
        known = {"id": "", "kind": "", "status": "succeeded", "has_plot": plot is not None}
        fields = known | {"created_at": datetime.fromtimestamp(status.st_mtime, UTC)} | _saved(header.metadata)
        arrays = {name: TensorInfo(shape=entry.shape, dtype=entry.dtype) for name, entry in header.entries.items()}
        record = JobRecord.model_validate(fields | {"tensors": arrays})
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        reason = error if isinstance(error, TensorFileError) else "its record is damaged"
        raise RequestError(f"{path} cannot be loaded: {reason}. Give the file that a result was saved in.") from None
    return RESULT_TYPES.get(record.kind, Result)(record, tree, plot)


def _saved(metadata: dict[str, str]) -> dict[str, Any]:
    """A file with no record has only its tensors to give."""
    if RECORD_KEY not in metadata:
        return {}
    fields = json.loads(metadata[RECORD_KEY])
    if not isinstance(fields, dict) or fields.pop("version", None) != RECORD_VERSION:
        raise TensorFileError("its record is damaged, or from a newer gradserve")
    return fields
