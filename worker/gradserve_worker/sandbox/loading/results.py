"""The whole result of an earlier job, for a kind that builds on it."""

from collections.abc import Collection
from typing import Any

from gradserve_common.protocol.files import Stored
from gradserve_worker.sandbox.job import Job
from gradserve_worker.sandbox.loading.files.stored import StoredResult, map_result


def read_result(job: Job[Any], stored: Stored, field: str, kinds: Collection[str] = ()) -> StoredResult:
    """The result in the request's `field`. With `kinds`, that of any other kind is refused.

    Its tensors are mapped, and do not count as the job's memory. Writing to one kills the process.
    """
    result = map_result(job, stored.job, f"the field {field}", read_only=True)
    if kinds and result.kind not in kinds:
        hint = f"Name a job of kind {' or '.join(kinds)}."
        raise result.refusal(f"the field {field}", "which cannot stand there", hint)
    return result
