"""What a check has found, each in the shape of an error."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.locating import Frame, locate
from gradserve_worker.messages import Code
from gradserve_worker.sandbox.faults.sendable import error_info


class Layer(NamedTuple):
    name: str  # empty for the model itself
    kind: str


class Site(NamedTuple):
    frames: Sequence[Frame] = ()  # innermost first
    layer: Layer | None = None


NOWHERE = Site()


class Findings:
    def __init__(self, code: Mapping[str, Code]) -> None:
        self.code = code
        self._found: dict[object, dict[str, Any]] = {}
        self.explained: set[str] = set()  # parameters whose lack of a gradient a finding accounts for

    def add(self, code: str, message: str, hint: str, site: Site, apart: str = "", **details: Any) -> None:
        """The site goes in place of `{at}` in the message. A line is reported once for each `apart`."""
        place = locate(site.frames, self.code)
        at = place.phrase
        if site.layer is not None and site.layer.name:
            at += f"{',' if at else ''} in layer {site.layer.name} ({site.layer.kind})"
            details["layer"] = site.layer.name
        info = error_info(JobFailure(code, message.replace("{at}", at), hint, **details), place.where, None)
        key = (
            code,
            apart,
            place.phrase or at or message,
            *(details.get(field) for field in ("function", "input", "operation")),
        )
        self._found.setdefault(key, info.model_dump(exclude={"retryable", "traceback"}))

    def add_unchecked(self, message: str, hint: str, site: Site = NOWHERE, **details: Any) -> None:
        """What could not be judged. It may be sound, but the check cannot say so."""
        self.add("unchecked", message, hint, site, message, **details)

    def has(self, code: str) -> bool:
        return any(finding["code"] == code for finding in self._found.values())

    def as_list(self) -> list[dict[str, Any]]:
        return list(self._found.values())
