"""Recognises an exception that confinement caused, from the exception alone: a job that breaks no rule pays nothing."""

import dis
import errno
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.sandbox.confinement.os_calls import Refused

HINTS = {
    "network": "A job has no network. Download what it needs beforehand, and send it as the checkpoint or the data.",
    "process": "A job is one process, and can neither start nor touch another. Use threads, or do that work before "
    "sending the job; give a DataLoader num_workers=0.",
    "file": "A job reads only the installed libraries, and writes only in its working folder, where `tempfile` also "
    "writes. Send the file as the checkpoint, the data or a part of the source archive.",
    "system_call": "A job may compute, start threads and use its working folder. Do the rest before sending it.",
}
TRITON_HINT = (
    "Triton compiles its kernels by running cc and ptxas, and a job can start no process. Use the layer's plain torch "
    'form, such as attn_implementation="sdpa" or "eager" in transformers.'
)
NETWORK_CALLS = re.compile(r"socket|connect(_ex)?|bind|listen|sendto")
STARTING_CALLS = re.compile(r"fork(pty)?|exec[lv]p?e?|posix_spawnp?")
TOUCHING_CALLS = re.compile(r"kill(pg)?|prlimit|setpriority|sched_set\w+|pidfd_\w+|setsid|setpg(id|rp)")
# Native code, such as `torch.save` and `dlopen`, gives only the error's text.
DENIED = re.compile(r"Permission denied|Operation not permitted|^File .* cannot be opened")

_scratch: Path | None = None


def expect(scratch: Path) -> None:
    """From now on this process is confined."""
    global _scratch
    _scratch = scratch


def violation(error: BaseException, place: str) -> JobFailure | None:
    """The failure to report, if confinement is why `error` was raised."""
    if _scratch is None:
        return None
    for link in reversed(list(_causes(error))):
        if found := _attempt(link, _scratch):
            kind, tried = found
            message = f"The job tried to {tried}{place}, which its sandbox does not allow."
            hint = TRITON_HINT if kind == "process" and "triton" in _packages(_stack(link)) else HINTS[kind]
            return JobFailure("sandbox_violation", message, hint, kind=kind, tried=tried)
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Libraries translate an error with a `raise` in its handler. A slip in a handler is a fault of its own."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if _is_from_raise(error) else None)


def _attempt(error: BaseException, scratch: Path) -> tuple[str, str] | None:
    """Its kind, and what it was."""
    if isinstance(error, Refused):
        return "file", f"change the mode or times of {error.filename}"
    if not isinstance(error, OSError | RuntimeError | ImportError) or _is_from_raise(error):
        return None
    # The job called `kill`, whatever our wrapper of it did.
    stack = [entry for entry in _stack(error) if entry.tb_frame.f_code.co_name != "send_and_deliver"]
    if not stack:
        return None
    call = _called(stack[-1])
    if not isinstance(error, OSError) or error.errno is None:
        text = error.args[0] if error.args and isinstance(error.args[0], str) else ""
        return ("file", f"use a file not its own ({text[:300].strip()})") if DENIED.search(text) else None
    # On a GPU slot, `connect` finds nothing.
    if isinstance(error, socket.gaierror | socket.herror) or (error.errno == errno.ENOENT and call == "connect"):
        return "network", "use the network"
    if error.errno not in (errno.EPERM, errno.EACCES, errno.EXDEV):
        return None
    if stack[-1].tb_frame.f_globals.get("__name__") == "socket" or NETWORK_CALLS.fullmatch(call):
        return "network", "use the network"
    if _packages(stack) & {"subprocess", "multiprocessing"} or STARTING_CALLS.fullmatch(call):
        return "process", "start a process"
    if TOUCHING_CALLS.fullmatch(call):
        return "process", f"signal or change a process with {call}"
    paths = [os.fsdecode(path) for path in (error.filename, error.filename2) if isinstance(path, str | bytes | Path)]
    if outside := [path for path in paths if not Path(os.path.realpath(path)).is_relative_to(scratch)]:
        return "file", f"use the file {outside[0]}".encode(errors="backslashreplace").decode()
    if paths and error.errno == errno.EACCES:  # by the mode that it gave its own file
        return None
    return "system_call", f"call {call}" if call else "make a system call"


def _stack(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _packages(stack: list[TracebackType]) -> set[str]:
    return {str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0] for entry in stack}


def _is_from_raise(error: BaseException) -> bool:
    """As opposed to from a call into native code."""
    return any(
        dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS" for entry in _stack(error)[-1:]
    )


def _called(entry: TracebackType) -> str:
    """The `kill` of `os.kill(pid, 9)`: the last name loaded by an expression that starts where the call does."""
    steps = [
        (step, (step.positions.lineno, step.positions.col_offset))
        for step in dis.get_instructions(entry.tb_frame.f_code)
        if step.offset <= entry.tb_lasti and step.positions
    ]
    names = [step.argval for step, start in steps if start == steps[-1][1] and step.opname.startswith("LOAD_")]
    return names[-1] if names and isinstance(names[-1], str) else ""
