"""One run of a job on several devices. All its ranks start together, and the first to fail ends the rest."""

import asyncio
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from gradserve_worker.messages import Done, Rank
from gradserve_worker.supervisor.attempt.crew import Station
from gradserve_worker.supervisor.sandboxes.handle import Sandbox
from gradserve_worker.supervisor.sandboxes.pool import Needs

STACKS_SECONDS = 2  # in which the other ranks of a job that is out of time show theirs


class Verdict(NamedTuple):
    done: Done
    rank: int  # whose word it is


async def start_ranks(stations: Sequence[Station], needs: Needs) -> list[Sandbox]:
    """They find each other in a file that has no name, so no other process can."""
    with tempfile.TemporaryFile() as meeting_place:
        starting = [
            asyncio.create_task(
                station.sandboxes.take_rank(Rank(number=number, count=len(stations)), meeting_place.fileno(), needs)
            )
            for number, station in enumerate(stations)
        ]
        try:
            return list(await asyncio.gather(*starting))
        except BaseException:
            for task in starting:
                task.cancel()
            for outcome in await asyncio.gather(*starting, return_exceptions=True):
                if isinstance(outcome, Sandbox):
                    outcome.retire()
            raise


async def judge(runs: Sequence[asyncio.Task[Done]], labels: Sequence[str]) -> Verdict:
    """The leader's answer with every rank's warnings, or else the word of the rank that is at fault."""
    try:
        going = set(runs)
        while going and not _failures(runs):
            _, going = await asyncio.wait(going, return_when=asyncio.FIRST_COMPLETED)
        if going and any(_is_timeout(failure.done) for failure in _failures(runs)):
            await asyncio.wait(going, timeout=STACKS_SECONDS)
        if not (failures := _failures(runs)):
            answer = runs[0].result()
            for run in runs[1:]:
                answer.warnings |= run.result().warnings
            return Verdict(answer, 0)
    finally:
        for run in runs:
            run.cancel()
        await asyncio.gather(*runs, return_exceptions=True)
    # A rank that only waited for another has no line of the user's.
    verdict = next((failure for failure in failures if failure.done.error and failure.done.error.where), failures[0])
    if (error := verdict.done.error) is not None:
        error.details |= {"rank": verdict.rank, "device": labels[verdict.rank]}
        if stacks := [
            f"Rank {rank}:\n{done.error.traceback}" for done, rank in failures if done.error and done.error.traceback
        ]:
            error.traceback = "\n".join(stacks) if len(stacks) > 1 else error.traceback
    return verdict


def _failures(runs: Sequence[asyncio.Task[Done]]) -> list[Verdict]:
    """Raises what a run has raised."""
    ended = [Verdict(run.result(), rank) for rank, run in enumerate(runs) if run.done()]
    return [verdict for verdict in ended if verdict.done.error is not None or verdict.done.restart is not None]


def _is_timeout(done: Done) -> bool:
    return done.error is not None and done.error.code == "timeout"
