"""A job's code can write anything to its socket and its result. Only what passes here reaches a record."""

from gradserve_common.protocol.codes import WARNING_CODES, about
from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.text import plain
from gradserve_common.store.queue.views import Ending

MAX_ENDING_BYTES = 4 * 2**20
MAX_WARNINGS = 100


def vetted(ending: Ending) -> Ending:
    ending.warnings = [plain(warning) for warning in ending.warnings[:MAX_WARNINGS]]
    ending.warning_codes = [code if code in WARNING_CODES else "other" for code in ending.warning_codes[:MAX_WARNINGS]]
    if ending.error is not None:
        ending.error.retryable = about(ending.error.code).retryable
    try:
        size = len(ending.model_dump_json())
    except ValueError:
        return _refused(ending, "cannot be written as JSON")
    if size > MAX_ENDING_BYTES:
        return _refused(ending, f"needs {size:,} bytes in its record, and the limit is {MAX_ENDING_BYTES:,}")
    if ending.error is not None and about(ending.error.code).exception is None:
        return _refused(ending, "has an error code that does not exist")
    return ending


def _refused(ending: Ending, fault: str) -> Ending:
    hint = "Ask for fewer arrays with `params`. A job's code must not write to descriptors that it did not open."
    return Ending(stats=ending.stats, error=JobFailure("crashed", f"The job's answer {fault}.", hint).info())
