"""When a job that failed is run again at once, in another way, within the same attempt."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from gradserve_common.protocol.errors import ErrorInfo
from gradserve_worker.messages import Done

PIECES = tuple(2 * 4**step for step in range(12))
LATE_CUDA_ERRORS = (700, 710)  # raised by whichever call next waits for the GPU


class Manner(NamedTuple):
    pieces: int = 1
    blocking: bool = False


async def run_with_reruns(run: Callable[[Manner], Awaitable[Done]], is_crowded: Callable[[], bool]) -> Done:
    """`is_crowded` says whether a spare sandbox holds memory of the GPU that the job was entitled to."""
    first = await run(Manner())
    if first.error is not None and first.error.details.get("memory") == "device" and is_crowded():
        first = await run(Manner())  # in that spare, and so alone
    if first.error is not None and first.error.code == "out_of_memory":
        return await _in_pieces(run, first, first.error)
    if first.error is not None and first.error.details.get("cuda_error") in LATE_CUDA_ERRORS:
        located = await run(Manner(blocking=True))
        if located.error is None:
            located.warnings[f"A first run failed, and a second did not. {first.error.message}"] = "ran_again"
        return located if located.error is None or located.error.code == first.error.code else first
    return first


async def _in_pieces(run: Callable[[Manner], Awaitable[Done]], first: Done, error: ErrorInfo) -> Done:
    """The answer from smaller pieces, or else the first error, with why they did not help."""
    for pieces in PIECES:
        done = await run(Manner(pieces=pieces))
        if done.error is None or done.error.code not in ("out_of_memory", "timeout"):
            return done
        reason = "the job's time ran out" if done.error.code == "timeout" else done.error.details.get("unsplittable")
        if reason:
            error.message += f" Smaller pieces are no way out: {reason}."
            error.details["unsplittable"] = reason
            break
    return first
