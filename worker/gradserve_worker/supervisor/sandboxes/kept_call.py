"""A sandbox that has run the forward job of a remote call, and keeps its graph for the backward job."""

import asyncio
import time
from typing import NamedTuple

from gradserve_common.liveness import is_stopped
from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.kinds.forward import ForwardRequest
from gradserve_common.protocol.kinds.grad import GradRequest
from gradserve_worker.supervisor.sandboxes.handle import Sandbox
from gradserve_worker.supervisor.sandboxes.spares import once_ready

KEEP_SECONDS = 10
READY_SECONDS = 5
LOOK_SECONDS = 0.1
# All that bears on the forward pass. The model holds the call's arguments.
SHARED_FIELDS = {"model", "seed", "drawn_seed", "first_batch", "dtype", "autocast", "mode", "env", "limits"}


class Call(NamedTuple):
    """A job that may be one of a remote call's. Only the sandbox, which opens the model, knows if it is."""

    identity: tuple[str, str]
    is_forward: bool


def call_of(request: Request, tenant: str) -> Call | None:
    if not isinstance(request, ForwardRequest | GradRequest) or request.params or len(request.data) > 1:
        return None
    if isinstance(request, GradRequest) and request.loss != "model":
        return None
    return Call((tenant, request.model_dump_json(include=SHARED_FIELDS)), isinstance(request, ForwardRequest))


class KeptCall:
    """No job's limits watch the sandbox while it waits, so it is stopped."""

    def __init__(self, call: Call, sandbox: Sandbox) -> None:
        self._identity, self._sandbox = call.identity, sandbox
        self._pausing = asyncio.create_task(self._pause())
        self._guarding = asyncio.create_task(self._guard())

    def is_awaiting(self, call: Call | None) -> bool:
        return call is not None and not call.is_forward and call.identity == self._identity

    async def take(self) -> Sandbox | None:
        """None if it is gone."""
        is_there = False
        try:
            is_there = await self._pausing and not self._guarding.done() and not self._sandbox.exited.done()
        finally:
            if not is_there:
                self.drop()
        if not is_there:
            return None
        self._guarding.cancel()
        self._sandbox.go_on()
        return self._sandbox

    def drop(self) -> None:
        self._pausing.cancel()
        self._guarding.cancel()
        self._pausing.add_done_callback(lambda _: self._sandbox.retire())  # until then it reads from the socket

    async def _pause(self) -> bool:
        if not await once_ready(self._sandbox, READY_SECONDS):
            return False
        self._sandbox.pause()
        return True

    async def _guard(self) -> None:
        """Its code may have set a timer that wakes it."""
        end = time.monotonic() + KEEP_SECONDS
        is_kept = await asyncio.shield(self._pausing)
        while is_kept:
            await asyncio.sleep(LOOK_SECONDS)
            is_kept = time.monotonic() < end and is_stopped(self._sandbox.pid)
        self._sandbox.retire()
