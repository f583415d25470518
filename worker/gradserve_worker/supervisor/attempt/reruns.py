"""When a job is run again at once, in another way, within the same attempt. Nothing else decides that."""

from collections.abc import Awaitable, Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from gradserve_common.protocol.errors import ErrorInfo, JobFailure
from gradserve_common.protocol.fields import MatrixRequest, Spreading
from gradserve_common.protocol.kind import Kind
from gradserve_worker.messages import Done, Restart

PIECES = tuple(2 * 4**step for step in range(12))
LATE_CUDA_ERRORS = (700, 710)  # raised by whichever call next waits for the GPU


class Manner(NamedTuple):
    keep_graphs: bool = True
    pieces: int = 1
    failed_pieces: int = 0
    blocking: bool = False
    without_spares: bool = False  # on its GPU
    retraces: str | None = None
    # Each of these is for a run that the sandbox stopped, to start again elsewhere.
    needs_new_process: bool = False
    imports_ahead: bool = True
    checks_storage: bool = False

    @property
    def is_alone(self) -> bool:
        return self.without_spares or self.blocking or not self.keep_graphs

    @property
    def may_be_warm(self) -> bool:
        return not (self.needs_new_process or self.blocking)


Running = Callable[[Manner], Awaitable[Done]]
RESTARTS: dict[Restart | None, dict[str, Any]] = {
    "used_process": {"needs_new_process": True},
    "kept_call": {"needs_new_process": True},
    "other_imports": {"imports_ahead": False},
    "frees_storage": {"checks_storage": True},
}


async def run_with_reruns(
    run: Running, kind: Kind, is_crowded: Callable[[], bool], is_saved: Callable[[], bool]
) -> Done:
    """`is_crowded` says whether a spare sandbox held memory of the GPU that the job was entitled to.

    `is_saved` says whether the job has a saved state, from which another could go on.
    """
    run = _with_restarts(run)
    manner = Manner()
    first = await run(manner)
    if first.error is not None and first.error.details.get("memory") == "device" and is_crowded():
        first = await run(manner := Manner(without_spares=True))
    if first.error is not None and first.error.code == "out_of_memory":
        return (
            first
            if "unsplittable" in first.error.details
            else await _in_less_memory(run, kind, first, first.error, is_saved)
        )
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


async def _in_less_memory(
    run: Running, kind: Kind, first: Done, error: ErrorInfo, is_saved: Callable[[], bool]
) -> Done:
    """The answer of the first run that fits, or else the first error, with why no other helped."""
    reason = None if kind.in_pieces else f"jobs of the kind {kind.name} are not split"
    for manner in _ever_smaller(kind):
        done = await run(manner)
        if done.error is None:
            done.warnings[_what_it_took(manner)] = "ran_again"
        if done.error is None or done.error.code not in ("out_of_memory", "timeout"):
            return await _retraced(run, done, manner)
        if done.error.code == "timeout" and is_saved():
            return done
        if reason := _why_to_stop(done.error, error):
            break
    if reason:
        error.message += f" Smaller pieces are no way out: {reason}."
        error.details["unsplittable"] = reason
    return first


def _ever_smaller(kind: Kind) -> Iterator[Manner]:
    counts = PIECES
    if issubclass(kind.request, MatrixRequest) and not issubclass(
        kind.request, Spreading
    ):  # it passes over the data many times
        yield Manner(keep_graphs=False)  # this may be enough, and suits every model
        counts = PIECES[1:]
    if kind.in_pieces:
        for failed_pieces, pieces in pairwise((1, *counts)):
            yield Manner(keep_graphs=False, pieces=pieces, failed_pieces=failed_pieces)


def _why_to_stop(latest: ErrorInfo, first: ErrorInfo) -> str | None:
    if latest.code == "timeout":
        return "the job's time ran out"
    if "largest_batch" not in latest.details:
        return latest.details.get("unsplittable")
    if "vectors_mib" in first.details:
        return "those vectors leave no room for the rest of the job"
    return "even a single sample does not fit"


def _what_it_took(manner: Manner) -> str:
    if manner.pieces == 1:
        return "The job ran out of memory, so it ran again without keeping any batch's graph."
    return (
        f"The job ran out of memory, so each batch was split into up to {manner.pieces} pieces. The answer is that of "
        "the whole batches, up to rounding. Smaller batches, or a higher limit, save the time of the failed tries."
    )
