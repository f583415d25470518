"""What the pages make of a list's address, and of a sweep in it."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

from gradserve_common.protocol.errors import Refusal
from gradserve_common.store.database import Database
from gradserve_common.store.queue.listing import STATUSES, Counts, listing
from gradserve_service.dashboard.addresses import LIST_PARAMETERS

CURVE_STAGES = 50


async def filters_of(database: Database, tenant: str, status: str, kind: str, tag: str) -> dict[str, str]:
    """Spaces around a word come from pasting it, unless some job's tag does have them."""
    if tag != tag.strip() and not (await listing(database, tenant, {"tag": tag}, 1)).entries:
        tag = tag.strip()
    return status_filter(status) | {
        name: value for name, value in {"kind": kind.strip().lower(), "tag": tag}.items() if value
    }


def status_filter(given: str) -> dict[str, str]:
    status = given.strip().lower()
    if status and status not in STATUSES:
        raise Refusal("invalid_request", f"status: there is none called {given!r}. There are {', '.join(STATUSES)}.")
    return {"status": status} if status else {}


def misspelt(parameters: Mapping[str, str]) -> dict[str, str]:
    """Each with what was likely meant. Links collect other parameters as they are passed on, and those mean nothing."""
    unknown = islice((name for name in parameters if name not in LIST_PARAMETERS), 10)
    return {
        name: close[0] for name in unknown if (close := get_close_matches(name[:40].lower(), LIST_PARAMETERS, 1, 0.8))
    }


@dataclass(frozen=True)
class SweepView:
    counts: Counts
    total: int

    @property
    def unsent(self) -> int:
        """The checkpoints that have no job. The sweep's program sends only a few at a time."""
        return max(self.total - sum(self.counts.values()), 0)

    @property
    def unended(self) -> int:
        return self.counts["queued"] + self.counts["running"]

    @property
    def stage(self) -> str:
        """In the address of its curve, so that an open page has it drawn only so often, however long the sweep."""
        return f"{self.status}-{self.counts['succeeded'] * CURVE_STAGES // self.total}"

    @property
    def status(self) -> str:
        if self.counts["queued"] == sum(self.counts.values()):
            return "queued"
        if self.unended:
            return "running"
        if self.counts["succeeded"] >= self.total:  # a job whose files were lost is sent again
            return "succeeded"
        if self.counts["canceled"]:
            return "canceled"
        return "failed" if self.counts["failed"] else "incomplete"
