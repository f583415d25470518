"""The two ways in which a job's batches are shared: among ranks side by side, or among the jobs of a spread."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.fields import Request
from gradserve_curvature.hosting import Division, Gathering, Journal
from gradserve_worker.messages import Spread
from gradserve_worker.sandbox.job import Job, Outcome, Share
from gradserve_worker.sandbox.loading.batches import Batches
from gradserve_worker.sandbox.loading.files.stored import map_result
from gradserve_worker.sandbox.sharing.gang import Gang
from gradserve_worker.sandbox.sharing.journal import JobJournal
from gradserve_worker.sandbox.sharing.values import frozen, thawed

T = TypeVar("T")


class PartDone(BaseException):
    """This process has done its part, short of the job's answer."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def among_ranks(job: Job[Request], gang: Gang) -> Job[Request]:
    """Each has a run of the batches. A rank that is left with none has the first as a stand-in."""
    counts = Batches(job).counts()
    starts, count = list(accumulate(counts, initial=0)), min(gang.rank.count, sum(counts))
    gang.has_batches = gang.rank.number < count
    own = _run(gang.rank.number, count, starts[-1]) if gang.has_batches else range(1)
    files = {
        file: slice(max(0, own.start - start), own.stop - start)
        for file, start in enumerate(starts[:-1])
        if start < own.stop and start + counts[file] > own.start
    }
    share = Share(own, files, is_last=own.stop == starts[-1])
    return replace(job, share=share, division=_AmongRanks(job.journal, gang, own))


def among_jobs(job: Job[Request], spread: Spread, journal: JobJournal) -> Job[Request]:
    """Each has a run of the files, which count as one batch each. The job that was sent has none, and merges."""
    if spread.number is None:
        return replace(job, share=Share(range(0), {}, is_last=False), division=_Merging(job, spread, journal))
    own = _run(spread.number, spread.count, len(job.request.data))
    share = Share(own, dict.fromkeys(own, slice(None)), is_last=spread.number + 1 == spread.count)
    return replace(job, share=share, division=_OneShare(journal, spread))


def _run(number: int, count: int, length: int) -> range:
    return range(length * number // count, length * (number + 1) // count)


class _AmongRanks(Division):
    def __init__(self, journal: Journal, gang: Gang, own: range) -> None:
        super().__init__(journal)
        self.group = self._gang = gang
        self._own, self.layout = own, f"in {gang.rank.count} ranks"

    def of_share(self, name: str) -> str:
        return f"{name} of {self._own}"

    def total(
        self,
        name: str,
        gathering: Gathering,
        add: Callable[[], None],
        finish: Callable[[], T],
        *,
        is_last: bool = False,
    ) -> T:
        gang = self._gang

        def compute() -> T:
            add()
            if not gang.is_leader:
                gang.send_to_leader([gathering.value()] if gang.has_batches else [])
                if is_last:
                    raise PartDone(Outcome())
            for number in range(1, gang.rank.count) if gang.is_leader else ():
                for value in gang.receive_from(number):
                    gathering.merge(value)
            return finish() if is_last else gang.agreed(finish)

        return self.journal.once(name, compute)


class _OneShare(Division):
    """It runs the job from its start to its own stage. The stages before that are in its parent's notes."""

    def __init__(self, journal: Journal, spread: Spread) -> None:
        super().__init__(journal)
        self._stage, self.layout = spread.stage, f"in {spread.count} shares"

    def total(
        self,
        name: str,
        gathering: Gathering,
        add: Callable[[], None],
        finish: Callable[[], T],
        *,
        is_last: bool = False,
    ) -> T:
        if name == self._stage:
            add()
            raise PartDone(Outcome(tensors={"share": frozen(gathering.value())}))
        earlier: T | None = self.journal.noted(name)
        if earlier is None:
            hint = "Check the blob storage, then send the job again."
            raise JobFailure("internal", "What the earlier shares of this spread found is lost or damaged.", hint)
        return earlier


class _Merging(Division):
    """At each pass it ends, to be queued again once the shares have made that pass."""

    def __init__(self, job: Job[Any], spread: Spread, journal: JobJournal) -> None:
        super().__init__(journal)
        self._job, self._spread, self._journal = job, spread, journal
        self.layout = f"in {spread.count} shares"

    def total(
        self,
        name: str,
        gathering: Gathering,
        add: Callable[[], None],
        finish: Callable[[], T],
        *,
        is_last: bool = False,
    ) -> T:
        def compute() -> T:
            if name != self._spread.stage:
                self._journal.save_notes()
                raise PartDone(Outcome(awaited_stage=name))
            for done, share in enumerate(self._spread.ended, 1):
                gathering.merge(thawed(map_result(self._job, share, "a share", read_only=True).tensors["share"]))
                self._job.host.progress(done, self._spread.count, "shares")
            return finish()

        return self.journal.once(name, compute)
