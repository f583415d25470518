"""Turns the exception that ended a job into the job's error."""

import errno
import re
import traceback
from collections.abc import Iterator, Mapping

import torch

from gradserve_common.protocol.errors import ErrorInfo, JobFailure
from gradserve_curvature import CurvatureError
from gradserve_layers import LayerError
from gradserve_worker.locating import OUR_CODE, Frame, locate
from gradserve_worker.memory import out_of_memory
from gradserve_worker.messages import Code
from gradserve_worker.sandbox.confinement import violation
from gradserve_worker.sandbox.memory_limit import MIB, MemoryLimit

MAX_MESSAGE_CHARACTERS, MAX_TRACEBACK_CHARACTERS = 2000, 20_000
STARVED = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|could not create a primitive$|can't start new thread"
    r"|std::bad_alloc|Cannot allocate memory"
)
WANTED = re.compile(r"tried to allocate (\d+) bytes")


def printable(text: str, limit: int) -> str:
    """Short enough, and valid UTF-8."""
    return (text if len(text) <= limit else text[:limit] + "…").encode(errors="backslashreplace").decode()


def explain(error: BaseException, code: Mapping[str, Code], memory: MemoryLimit) -> ErrorInfo:
    chain = list(_chain(error))
    where, place = locate((frame for link in chain for frame in _frames(link)), code)
    starved = next((link for link in chain if _is_starved(link)), None)
    if starved is not None:
        wanted = WANTED.search(_text(starved))
        failure = out_of_memory(place, memory.host_mib, memory.peak_mib(), int(wanted[1]) / MIB if wanted else None)
    elif any(isinstance(link, torch.OutOfMemoryError) for link in chain):
        failure = _device_out_of_memory(place, memory.device_mib)
    else:
        failure = violation(error, place) or _name(error, place)
    trace = _traceback(error, code, with_ours=failure.code == "internal")
    return failure.info().model_copy(
        update={
            "message": printable(failure.message, MAX_MESSAGE_CHARACTERS),
            "where": where,
            "traceback": printable(trace[-MAX_TRACEBACK_CHARACTERS:], MAX_TRACEBACK_CHARACTERS),
        }
    )


def _traceback(error: BaseException, code: Mapping[str, Code], *, with_ours: bool) -> str:
    described = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = described
    while link is not None and not with_ours:
        link.stack[:] = [frame for frame in link.stack if not OUR_CODE.search(frame.filename)]
        link = link.__cause__ or link.__context__
    text = "".join(described.format())
    for file in code.values():
        text = text.replace(f'File "{file.path}"', f'File "{file.name}"')
    return text


def _name(error: BaseException, place: str) -> JobFailure:
    kind = type(error).__name__
    if isinstance(error, JobFailure):
        return error
    if isinstance(error, CurvatureError | LayerError):
        return JobFailure(error.code, error.message, error.hint, **error.details)
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        message = f"The job exited with status {status}{place}, and gave no result."
        hint = 'Raise an exception in place of exiting, and keep scripts under `if __name__ == "__main__":`.'
        return JobFailure("crashed", message, hint, exit_status=status)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        hint = "Delete old jobs, or give the worker's disk more room; then send the job again."
        return JobFailure("storage_full", f"The disk had no room for what the job wrote{place}.", hint)
    if isinstance(error, ModuleNotFoundError):
        hint = "Install it where the worker runs. /v1/workers lists the packages that are there."
        message = f"The worker has no module {error.name!r}, which is imported{place or ' by the model'}."
        return JobFailure("invalid_model", message, hint, module=error.name)
    if not place and _is_ours(error):
        hint = "The fault is ours. Please report it, with the traceback."
        return JobFailure("internal", f"gradserve raised {kind}: {_text(error)}", hint, exception=kind)
    hint = "Run the model and its loss on one batch in your own process: they should raise the same."
    hint = printable(" ".join(map(str, getattr(error, "__notes__", ()))), MAX_MESSAGE_CHARACTERS) or hint
    return JobFailure("model_error", f"The model raised {kind}{place}: {_text(error)}", hint, exception=kind)


def _device_out_of_memory(place: str, limit_mib: int | None) -> JobFailure:
    peak_mib = round(torch.cuda.max_memory_reserved() / MIB, 1) if torch.cuda.is_initialized() else 0.0
    return JobFailure(
        "out_of_memory",
        f"The job ran out of GPU memory{place}: its limit is {limit_mib} MiB, and it had reached {peak_mib:,.0f} MiB.",
        "Send smaller batches, or raise limits.device_memory_mib. Other processes may hold some of the GPU.",
        memory="device",
        limit_mib=limit_mib,
        peak_mib=peak_mib,
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _frames(error: BaseException) -> list[Frame]:
    """Innermost first."""
    frames = [
        Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append(Frame(error.filename, error.lineno, "<module>"))
    return frames[::-1]


def _is_starved(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | OSError) and STARVED.search(_text(error)) is not None
    )


def _is_ours(error: BaseException) -> bool:
    # torch's operators and a call with the wrong arguments raise these in our frames, for the model's faults.
    if isinstance(error, RuntimeError | TypeError | ValueError | IndexError):
        return False
    return OUR_CODE.search(_frames(error)[0].path) is not None


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be printed)"
