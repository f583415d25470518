"""Says why a sandbox gave no answer, from its exit status and the stack that `faulthandler` dumped."""

import re
import signal
from enum import Enum, auto

from gradserve_common.protocol.errors import ErrorInfo, JobFailure
from gradserve_worker.locating import OUR_CODE, Frame, locate
from gradserve_worker.memory import out_of_memory
from gradserve_worker.supervisor.attempt.file_watch import FileWatch
from gradserve_worker.supervisor.machine.allowance import Allowance
from gradserve_worker.supervisor.sandboxes.handle import Sandbox

FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}) in (.*)$', re.MULTILINE)
THREAD = re.compile(r"^(?=Thread 0x|Current thread 0x)", re.MULTILINE)
ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(000[0-9a-f]{5}))")
# What native libraries print as they give up for lack of memory.
STARVED = re.compile(
    rb"libgomp: (Thread creation failed|Out of memory)|std::bad_alloc|cannot allocate memory for thread-local"
    rb"|OpenBLAS.*Memory allocation"
)
MAX_TRACEBACK_FRAMES = 60
PAUSE_SHARE = 0.1  # of its limit: a job that was suspended for longer has not had its time

NATIVE_HINT = (
    "Native code failed at that line: look for a C extension, a ctypes call, or a tensor whose storage was freed "
    "or is smaller than its shape."
)
SIGNAL_HINTS = {
    "SIGFPE": "Native code divided an integer by zero, or overflowed doing so. Check the integer tensors at that line.",
    "SIGABRT": "A native library gave up. The job's logs may hold its reason.",
    "SIGILL": "A native library was built for another processor than the worker's. Install a build that fits it.",
    "SIGKILL": "If the job did not kill itself, the machine may have run out of memory: see the kernel's log, and "
    "lower GRADSERVE_MEMORY_MIB on the worker.",
}


class Stop(Enum):
    TIMEOUT = auto()
    MEMORY = auto()
    ABANDONED = auto()


class Dump:
    def __init__(self, sandbox: Sandbox) -> None:
        text = ESCAPE.sub(_unescape, sandbox.faults.content().decode(errors="replace"))
        # The thread that took the signal comes first, then the main one, which is dumped last.
        threads = THREAD.split(text)[::-1]
        threads.sort(key=lambda thread: not thread.startswith("Current"))
        stacks = [[Frame(path, int(line), name) for path, line, name in FRAME.findall(thread)] for thread in threads]
        stacks.sort(key=lambda stack: (not any(frame.path in sandbox.code for frame in stack), not stack))
        self._frames, self._code = stacks[0], sandbox.code
        self.where, self.place = locate(self._frames, self._code)

    def explain(self, failure: JobFailure) -> ErrorInfo:
        lines = [
            f'  File "{self._code[path].name if path in self._code else path}", line {line}, in {function}\n'
            for path, line, function in reversed(self._frames[:MAX_TRACEBACK_FRAMES])
            if not OUR_CODE.search(path)
        ]
        traceback = "Traceback (most recent call last):\n" + "".join(lines) if lines else None
        return failure.info().model_copy(update={"where": self.where, "traceback": traceback})


def died(sandbox: Sandbox, allowed: Allowance) -> ErrorInfo:
    dump = Dump(sandbox)
    if sandbox.was_hung or not sandbox.exited.done():
        return _not_the_jobs_fault("The job's process was frozen from outside, and did not wake.")
    if (status := sandbox.exited.result()) is None:
        return _not_the_jobs_fault("The process that the worker forks sandboxes from has ended.")
    if sandbox.was_killed_for_memory():
        return _killed_for_memory(allowed.memory_mib, sandbox.peak_mib()).info()
    if STARVED.search(sandbox.output.content()[-2000:]):
        return dump.explain(out_of_memory(dump.place, allowed.memory_mib, sandbox.peak_mib()))
    if status >= 0:
        message = f"The job exited with status {status}{dump.place}, and gave no result."
        hint = "Raise an exception in place of exiting. If a library exited, the job's logs may hold its reason."
        return dump.explain(JobFailure("crashed", message, hint, exit_status=status))
    if status == -signal.SIGSYS:  # how seccomp ends a process; it leaves no stack
        tried = "make a system call of another architecture"
        message = f"The job tried to {tried}{dump.place}, which its sandbox does not allow."
        hint = "Use native libraries that were built for the worker's processor."
        return dump.explain(JobFailure("sandbox_violation", message, hint, kind="system_call", tried=tried))
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    hint = SIGNAL_HINTS.get(name, NATIVE_HINT)
    return dump.explain(JobFailure("crashed", f"The job died of {name}{dump.place}.", hint, signal=name))


def stopped(sandbox: Sandbox, allowed: Allowance, reason: Stop) -> ErrorInfo:
    dump = Dump(sandbox)
    if reason is Stop.ABANDONED:  # never recorded: the job has ended, or is another worker's
        return ErrorInfo(code="canceled", message="The job is no longer this worker's.")
    if reason is Stop.TIMEOUT and sandbox.paused_s > PAUSE_SHARE * allowed.run_s:
        paused = f"{sandbox.paused_s:.0f} s of the job's {allowed.run_s:g} s"
        return _not_the_jobs_fault(f"The worker or the job's process was suspended for {paused}.")
    return dump.explain(
        JobFailure(
            "timeout",
            f"The job was still running after its limit of {allowed.run_s:g} s, and was stopped{dump.place}.",
            "If it was stuck, look at that line. If it needs longer, send fewer batches, or raise limits.run_s "
            "up to the worker's GRADSERVE_MAX_RUN_SECONDS.",
            limit_s=allowed.run_s,
        )
    )


def too_large(sandbox: Sandbox, files: FileWatch) -> ErrorInfo:
    dump = Dump(sandbox)
    return dump.explain(files.failure(dump.place))


def garbled(sandbox: Sandbox, fault: str) -> ErrorInfo:
    hint = "Its code must not write to descriptors that it did not open."
    return Dump(sandbox).explain(JobFailure("crashed", f"The job's process sent the worker {fault}.", hint))


def _not_the_jobs_fault(message: str) -> ErrorInfo:
    return JobFailure("worker_lost", message, "The fault is not the job's. Send it again.").info()


def _killed_for_memory(limit_mib: int, peak_mib: float) -> JobFailure:
    return JobFailure(
        "out_of_memory",
        f"The kernel killed the job, because the worker's container or machine ran out of memory. The job had reached "
        f"{peak_mib:,.0f} MiB, and its own limit is {limit_mib:,} MiB.",
        "Send smaller batches, or give the worker more memory (under compose, GRADSERVE_WORKER_MEMORY). "
        "With a limits.memory_mib below that peak, the error names the line.",
        memory="host",
        limit_mib=limit_mib,
        peak_mib=peak_mib,
    )


def _unescape(match: re.Match[str]) -> str:
    """faulthandler writes ASCII."""
    return chr(int(match[1] or match[2] or match[3], 16)).encode(errors="replace").decode()
