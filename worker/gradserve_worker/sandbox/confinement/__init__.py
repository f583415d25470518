"""Keeps a job from the network, from other processes, and from files not its own."""

from pathlib import Path

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.messages import Confinement


def confine(scratch: Path, device: str) -> Confinement:
    """Before the sandbox's first thread starts."""
    return Confinement(missing=["This version confines nothing."])


def violation(error: BaseException, place: str) -> JobFailure | None:
    """The failure to report, if confinement is why `error` was raised."""
    return None
