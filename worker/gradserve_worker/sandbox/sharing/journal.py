"""A job's saved state. The supervisor decides when it is saved, and keeps the file."""

import hashlib
import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

import torch

from gradserve_common.protocol.attribution import SamplesRequest
from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.fields import IterativeRequest, Request
from gradserve_common.protocol.registry import KINDS
from gradserve_common.protocol.roles import Role
from gradserve_common.wire.trees import Tree
from gradserve_curvature.hosting import Journal, Spill
from gradserve_worker.messages import Run
from gradserve_worker.sandbox.job import Host
from gradserve_worker.sandbox.sharing.values import frozen, mapped, pieces_of, thawed

VERSION = 1
ASK_SECONDS = 0.25  # also how soon a job whose worker is stopping can hand over
# They decide where and for how long the work runs, and not what it is.
FREE_FIELDS = {"limits", "tags", "isolation", "device", "devices", "spread", "resume", "unsent_env"}
FREE_IF_ITERATIVE = {"max_products", "on_unconverged"}


class JobJournal(Journal):
    def __init__(self, request: Request, device: torch.device, host: Host, run: Run, spill: Spill | None) -> None:
        self._request, self._device, self._host, self._spill = request, device, host, spill
        saving, self._is_lean = run.saving, not run.keep_graphs
        self.seconds_between_saves = saving.every_s or math.inf
        self._may_save, self._asked = saving.every_s is not None, time.monotonic()
        self._offered: tuple[str, Callable[[], object]] | None = None
        own = self._read(of_parent=False) if saving.has_state else {}
        if own and isinstance(request, SamplesRequest) and self._is_lean and not own["is_lean"] and run.spread is None:
            own = {}  # its notes fix the sizes of groups, with which it has now run out of memory
        self.is_resumed = bool(own)
        host.warnings.update(own.get("warnings", {}))
        self._notes: dict[str, Any] = thawed(own.get("notes", {}))
        self._parents_notes = thawed(self._read(of_parent=True).get("notes", {})) if saving.has_parents_state else {}
        # Which tensors belong on a GPU cannot be told from the state of a CPU, and its random numbers differ too.
        self._work: dict[str, Tree] = own["work"] if own.get("device") == device.type else {}

    def recall(self, name: str) -> Any:
        return thawed(self._work.pop(name), self._device, self._spill) if name in self._work else None

    def offer(self, name: str, state: Callable[[], object]) -> None:
        self._offered = name, state
        if self._may_save and time.monotonic() - self._asked >= min(ASK_SECONDS, self.seconds_between_saves):
            self._save(must=False)
            self._asked = time.monotonic()

    def keep(self) -> None:
        if self._may_save and self._offered is not None:
            self._save(must=True, is_last=True)
        self._may_save = False

    def noted(self, name: str) -> Any:
        return self._notes.get(name, self._parents_notes.get(name))

    def note(self, name: str, value: object) -> None:
        self._notes[name], self._offered = value, None

    def save_notes(self) -> None:
        """For the jobs of a spread, which go on from them."""
        self._offered = None
        if self._notes:
            self._save(must=True)

    def _save(self, *, must: bool, is_last: bool = False) -> None:
        if (file := self._host.open_draft(must=must)) is None:
            return
        is_whole = False
        with suppress(OSError), file:  # the supervisor closes its end if there is no room
            work = {} if self._offered is None else {self._offered[0]: self._offered[1]()}
            if all(state is not None for state in work.values()):
                known = {"version": VERSION, "fields": self._fields(), "device": self._device.type}
                known |= {"is_lean": self._is_lean, "warnings": self._host.warnings}
                file.writelines(pieces_of(known | frozen({"notes": self._notes, "work": work})))
                file.flush()
                is_whole = True
        self._host.close_draft(is_whole=is_whole, is_last=is_last)

    def _read(self, *, of_parent: bool) -> dict[str, Any]:
        stream: BinaryIO | None = self._host.open_state(of_parent=of_parent)
        if stream is None:
            return {}
        with stream:
            saved: dict[str, Any] = mapped(stream)
        if saved["version"] != VERSION:
            return {}
        now = self._fields()
        if differing := sorted(
            name for name in now.keys() | saved["fields"] if now.get(name) != saved["fields"].get(name)
        ):
            forms, hint = KINDS[self._request.kind].forms, "Send the same job again, or leave resume out."
            if any(name in forms and forms[name].role is Role.BATCH for name in differing):
                hint = (
                    "Send the very batches of that job, or leave resume out. A DataLoader that shuffles or augments "
                    "gives others each time: keep `batches = list(loader)`, and send those both times."
                )
            raise JobFailure(
                "invalid_data",
                f"The job named in resume did other work than this one: they differ in {', '.join(differing)}.",
                f"{hint} The limits may differ.",
                fields=differing,
            )
        return saved

    def _fields(self) -> dict[str, str]:
        free = FREE_FIELDS | (FREE_IF_ITERATIVE if isinstance(self._request, IterativeRequest) else set())
        given = json.loads(self._request.model_dump_json(exclude=free, exclude_defaults=True))
        return {name: hashlib.sha256(json.dumps(value).encode()).hexdigest() for name, value in given.items()}
