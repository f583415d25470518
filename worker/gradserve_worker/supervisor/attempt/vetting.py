"""A job's code can write anything to its socket and its result. Only what passes here reaches a record."""

from gradserve_common.protocol.errors import RETRYABLE, JobFailure
from gradserve_common.protocol.text import plain
from gradserve_common.store.queue.views import Ending

MAX_ENDING_BYTES = 4 * 2**20
MAX_WARNINGS, MAX_CODE_CHARACTERS = 100, 40
CODES = frozenset(
    {
        *("invalid_model", "invalid_data", "model_error", "crashed", "out_of_memory", "timeout"),
        *("backward_recursion", "freed_storage", "sandbox_violation", "storage_full"),
        *("not_converged", "not_invertible", "non_finite", "not_differentiable"),
        *("blob_missing", "device_error", "worker_lost", "internal"),
    }
)


def vetted(ending: Ending) -> Ending:
    ending.warnings = [plain(warning) for warning in ending.warnings[:MAX_WARNINGS]]
    ending.warning_codes = [plain(code)[:MAX_CODE_CHARACTERS] for code in ending.warning_codes[:MAX_WARNINGS]]
    if ending.error is not None:
        ending.error.retryable = ending.error.code in RETRYABLE
    try:
        size = len(ending.model_dump_json())
    except ValueError:
        return _refused(ending, "cannot be written as JSON")
    if size > MAX_ENDING_BYTES:
        return _refused(ending, f"needs {size:,} bytes in its record, and the limit is {MAX_ENDING_BYTES:,}")
    if ending.error is not None and ending.error.code not in CODES:
        return _refused(ending, "has an error code that does not exist")
    return ending


def _refused(ending: Ending, fault: str) -> Ending:
    hint = "Ask for fewer arrays with `params`. A job's code must not write to descriptors that it did not open."
    return Ending(stats=ending.stats, error=JobFailure("crashed", f"The job's answer {fault}.", hint).info())
