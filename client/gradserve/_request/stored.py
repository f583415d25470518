"""An earlier job's result as an argument. Only the job's id is sent."""

import os
import re
from typing import Any, Protocol

from gradserve.errors import RequestError
from gradserve_common.protocol.files import JOB_ID_PATTERN

Entry = dict[str, str]  # as the request has it


class NamesResult(Protocol):
    """A `Result`, a `Job` or an `AsyncJob`."""

    def _id_as_input(self) -> str: ...


def is_result(value: Any) -> bool:
    """Text is `ID` or `ID:KEY`, unless a file has that name."""
    if isinstance(value, str):
        return re.fullmatch(JOB_ID_PATTERN, value.partition(":")[0]) is not None and not os.path.lexists(value)
    return hasattr(type(value), "_id_as_input")


def are_results(data: Any) -> bool:
    """Whether results stand in place of batches."""
    return any(map(is_result, _items(data)))


def whole_result(value: Any, field: str) -> Entry:
    """For a field that takes nothing else."""
    if isinstance(value, str) and re.fullmatch(JOB_ID_PATTERN, value):
        return {"job": value}
    if isinstance(value, str) or not is_result(value):
        found = f"{value!r:.80}" if isinstance(value, str) else f"a {type(value).__name__}"
        raise RequestError(f"{field}: expected an earlier job's result, the job or its id, not {found}.")
    return {"job": value._id_as_input()}


def tensors_in_result(value: NamesResult | str) -> Entry:
    job_id, _, key = (value if isinstance(value, str) else value._id_as_input()).partition(":")
    return {"job": job_id, "key": key} if key else {"job": job_id}


def batches_in_results(data: Any, field: str) -> list[Entry]:
    if not all(map(is_result, _items(data))):
        raise RequestError(f"{field}: this has a job's result among other batches. Give only results, or only batches.")
    return [tensors_in_result(item) for item in _items(data)]


def _items(data: Any) -> list[Any] | tuple[Any, ...]:
    return data if isinstance(data, list | tuple) else [data]
