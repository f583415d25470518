"""When a job that failed is run again at once, in another way, within the same attempt."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from gradserve_common.protocol.errors import ErrorInfo, JobFailure
from gradserve_worker.memory import SINGLE_SAMPLES
from gradserve_worker.messages import Done, Restart

PIECES = tuple(2 * 4**step for step in range(12))
LATE_CUDA_ERRORS = (700, 710)  # raised by whichever call next waits for the GPU


class Manner(NamedTuple):
    pieces: int = 1
    blocking: bool = False
    without_spares: bool = False  # on its GPU
    retraces: str | None = None
    # Each of these is for a run that the sandbox stopped, to start again elsewhere.
    needs_new_process: bool = False
    imports_ahead: bool = True
    checks_storage: bool = False

    @property
    def is_alone(self) -> bool:
        return self.without_spares or self.blocking or self.pieces > 1

    @property
    def may_be_warm(self) -> bool:
        return not (self.needs_new_process or self.blocking)


Running = Callable[[Manner], Awaitable[Done]]
RESTARTS: dict[Restart | None, dict[str, Any]] = {
    "used_process": {"needs_new_process": True},
    "other_imports": {"imports_ahead": False},
    "frees_storage": {"checks_storage": True},
}


async def run_with_reruns(run: Running, is_crowded: Callable[[], bool]) -> Done:
    """`is_crowded` says whether a spare sandbox held memory of the GPU that the job was entitled to."""
    run = _with_restarts(run)
    manner = Manner()
    first = await run(manner)
    if first.error is not None and first.error.details.get("memory") == "device" and is_crowded():
        first = await run(manner := Manner(without_spares=True))
    if first.error is not None and first.error.code == "out_of_memory":
        return first if "unsplittable" in first.error.details else await _in_pieces(run, first, first.error)
    if first.error is not None and first.error.details.get("cuda_error") in LATE_CUDA_ERRORS:
        located = await run(Manner(blocking=True))
        if located.error is None:
            located.warnings[f"A first run failed, and a second did not. {first.error.message}"] = "ran_again"
        return located if located.error is None or located.error.code == first.error.code else first
    return await _retraced(run, first, manner)


def _with_restarts(run: Running) -> Running:
    """A sandbox may ask for each kind of restart once, and it then holds for all the job's runs."""
    learned: dict[str, Any] = {}

    async def restarting(manner: Manner) -> Done:
        while (change := RESTARTS.get((done := await run(manner._replace(**learned))).restart)) is not None:
            if change.items() <= learned.items():
                hint = "Its code must not write to descriptors that it did not open."
                return Done(error=JobFailure("crashed", "The job's process kept asking to start again.", hint).info())
            learned.update(change)
        return done

    return restarting


async def _retraced(run: Running, done: Done, manner: Manner) -> Done:
    """With the error's line, if a watched run finds it. Whatever else that run does, the error stays as it is."""
    if done.error is not None and done.can_be_retraced:
        watched = (await run(manner._replace(retraces=done.error.code))).error
        if watched is not None and watched.code == done.error.code and watched.where and not done.error.where:
            done.error.where = watched.where
    return done


async def _in_pieces(run: Running, first: Done, error: ErrorInfo) -> Done:
    """The answer from smaller pieces, or else the first error, with why they did not help."""
    for pieces in PIECES:
        done = await run(Manner(pieces=pieces))
        if done.error is None or done.error.code not in ("out_of_memory", "timeout"):
            return await _retraced(run, done, Manner(pieces=pieces))
        reason = "the job's time ran out" if done.error.code == "timeout" else done.error.details.get("unsplittable")
        if reason == SINGLE_SAMPLES and "vectors_mib" in error.details:
            reason = "those vectors leave no room for the rest of the job"
        if reason:
            error.message += f" Smaller pieces are no way out: {reason}."
            error.details["unsplittable"] = reason
            break
    return first
