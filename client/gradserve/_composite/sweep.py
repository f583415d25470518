"""One job for each checkpoint. A few more are queued than there are slots, and fewer if they fill the quota."""

import os
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self
from urllib.parse import urlencode

from gradserve._composite.pending import PendingJob
from gradserve._request.arguments import by_name
from gradserve._request.checkpoints import Named, checkpoints_in
from gradserve._request.files import Files
from gradserve._request.inputs import Layers, Pretrained, Source
from gradserve._request.models import describe_checkpoint, model_at
from gradserve._request.optimizers import is_optimizer
from gradserve._request.request import JobRequest
from gradserve._results.base import Result
from gradserve._results.sweep import Sweep
from gradserve._transport import flows
from gradserve._transport.api import Api, Flow
from gradserve._transport.transfers import upload
from gradserve._transport.warnings import warn_caller
from gradserve.errors import GradserveError, JobError, RequestError, Unreachable
from gradserve_common.protocol.plots import label
from gradserve_common.protocol.records import JobReply
from gradserve_common.protocol.registry import KINDS, stays_on_service
from gradserve_common.protocol.text import listed

LEAST_IN_FLIGHT, SLOTS_FRESH_SECONDS = 4, 5
NO_ROOM = ("queue_full", "storage_full")


@dataclass(frozen=True)
class PendingSweep:
    job: PendingJob
    checkpoints: list[Named]
    key: str | None

    @classmethod
    def of_call(
        cls, kind: str, args: tuple[Any, ...], fields: dict[str, Any], checkpoints: Any, key: str | None
    ) -> Self:
        if kind in KINDS and "model" not in KINDS[kind].forms:
            raise RequestError(f"kind: {kind} has no model, so it has no checkpoints to sweep over.")
        arguments = by_name(kind, args, fields)
        if (model := arguments.get("model")) is None:
            raise RequestError("model: a sweep needs the model that the checkpoints belong to.")
        found, model = (
            checkpoints_in(checkpoints, "checkpoints"),
            model_at(model) if isinstance(model, str | os.PathLike) else model,
        )
        if is_optimizer(arguments.get("preconditioner")):
            raise RequestError(
                "preconditioner: an optimizer's state belongs to the present weights, and not to each checkpoint. "
                "Submit a job at each step of training, or give tensors by name to use the same for all."
            )
        if isinstance(model, Pretrained) and key is not None:
            raise RequestError("checkpoint_key: it does not apply to a save_pretrained folder.")
        if isinstance(model, Source | Layers | Pretrained):
            model = replace(model, checkpoint=[])  # its own would not be used
        return cls(PendingJob.of_call(kind, (), arguments | {"model": model}), found, key)

    def with_tensors_copied(self) -> Self:
        return replace(self, job=self.job.with_tensors_copied())

    def with_loader_read(self) -> Self:
        return replace(self, job=self.job.with_loader_read())

    def run(self, api: Api) -> Flow[Sweep]:
        return _Run(api, self).all()

    def request_for(self, common: JobRequest, number: int) -> JobRequest:
        files, model = Files(), dict(common.content["model"])
        field = "weights" if model["format"] in ("module", "pickle") else "checkpoint"
        model[field] = describe_checkpoint(files, self.checkpoints[number].checkpoint)
        model |= {} if self.key is None else {f"{field}_key": self.key}
        return common.joined(JobRequest(common.kind, {"model": model}, files.payloads))


class _Run:
    def __init__(self, api: Api, sweep: PendingSweep) -> None:
        self._api, self._sweep, self._common = api, sweep, sweep.job.whole()
        self._waiting = deque(range(len(sweep.checkpoints)))
        self._sent: dict[str, tuple[int, JobRequest]] = {}  # by the job's id, the oldest first
        self._outcomes: dict[int, Result | GradserveError] = {}
        self._sent_twice: set[int] = set()
        self._has_been_accepted, self._key = False, os.urandom(16).hex()
        self._room, self._counted_slots = 0, -float("inf")
        self._not_alone: set[str] = set()  # the jobs that were in flight beside another
        self._most_that_fit = len(sweep.checkpoints)  # in the quota, with their results

    def all(self) -> Flow[Sweep]:
        names = [name for name, _ in self._sweep.checkpoints]
        with self._api.bar.counting(len(names)) as self._count_one:
            try:
                yield from flows.canceling_on_failure(self._api, self._sent, self._until_done())
            except Unreachable as error:  # the results that have come are not lost with the service
                self._outcomes = dict.fromkeys(range(len(names)), error) | self._outcomes
        sweep = Sweep(self._common.kind, names, [self._outcomes[number] for number in range(len(names))])
        if sweep.errors:
            name, first = next(iter(sweep.errors.items()))
            if not sweep.results:
                first.add_note(f"Every checkpoint failed. This is the error of {name}.")
                raise first
            failed = f"{len(sweep.errors)} of the {len(sweep)} checkpoints failed: {listed(list(sweep.errors))}."
            warn_caller(f"{failed} Of {name}: {first.message}", "left_out")
        return sweep

    def _until_done(self) -> Flow[None]:
        while self._waiting or self._sent:
            if self._waiting and time.monotonic() - self._counted_slots > SLOTS_FRESH_SECONDS:
                self._room = max(LEAST_IN_FLIGHT, 2 * len((yield from flows.workers(self._api))))
                self._counted_slots = time.monotonic()
            while self._waiting and self._has_room() and (yield from self._send_next()):
                pass
            for place, job_id in enumerate(list(self._sent)):
                yield from self._look_at(job_id, 0 if place else flows.WATCHED_SECONDS)

    def _has_room(self) -> bool:
        return len(self._sent) < min(self._room, self._most_that_fit)

    def _send_next(self) -> Flow[bool]:
        """False if it must wait for one of the others to end."""
        number, made = self._waiting.popleft(), Future[JobRequest]()
        yield partial(self._make_request, number, made)
        if isinstance(unreadable := made.exception(), RequestError):
            self._end(number, unreadable)
            return True
        request = made.result()
        try:
            if number in self._sent_twice:
                yield from upload(self._api, request.payloads.values(), request.retention)
            record = yield from flows.submit(self._api, request)
        except RequestError as refusal:
            if refusal.code in NO_ROOM and self._sent:
                self._waiting.appendleft(number)
                self._room = len(self._sent)
                return False
            if refusal.code not in (*NO_ROOM, "too_large") and refusal.status and not self._has_been_accepted:
                raise  # so would any be
            self._end(number, refusal)
        else:
            self._sent[record.id], self._has_been_accepted = (number, request), True
            if len(self._sent) > 1:
                self._not_alone.update(self._sent)
            self._show(record)
        return True

    def _make_request(self, number: int, made: Future[JobRequest]) -> None:
        checkpoints = self._sweep.checkpoints
        name = label(checkpoints[number].name) or number
        header = urlencode({"key": self._key, "checkpoint": name, "total": len(checkpoints)})
        try:
            made.set_result(replace(self._sweep.request_for(self._common, number), sweep=header))
        except RequestError as error:
            made.set_exception(error)

    def _look_at(self, job_id: str, seconds: float) -> Flow[None]:
        api, (number, _) = self._api, self._sent[job_id]
        try:
            record = yield from flows.glance(api, job_id, seconds, with_result=True)
            api.warnings.pass_on(record)
            if not record.ended:
                self._show(record)
                return
            self._end(number, (yield from flows.result_of(api, record)))
            self._show(record)
            if not stays_on_service(record.kind):
                yield from flows.release(api, job_id)
        except (JobError, RequestError) as error:
            is_lost = error.code == "blob_missing" or (isinstance(error, RequestError) and flows.is_lost(error))
            if is_lost and number not in self._sent_twice:
                self._sent_twice.add(number)
                self._waiting.appendleft(number)
            elif error.code == "storage_full" and job_id in self._not_alone:
                self._most_that_fit = max(1, min(self._most_that_fit, len(self._sent)) // 2)
                self._waiting.appendleft(number)
            else:
                self._end(number, error)
        del self._sent[job_id]

    def _end(self, number: int, outcome: Result | GradserveError) -> None:
        self._outcomes[number] = outcome
        self._count_one()

    def _show(self, record: JobReply) -> None:
        if self._api.shows_progress:
            self._api.bar.show(record)
