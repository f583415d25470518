"""Watches a zygote or a nursery, and its sandboxes. One that is stopped is woken, and one that is hung is killed."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from gradserve_common.liveness import LOOK_SECONDS, Pulse
from gradserve_worker.supervisor.sandboxes.handle import Sandbox

WAKE_SECONDS = 1.0  # waking loses nothing, so it need not wait for certainty
HUNG_SECONDS = 15.0  # a zygote's loop turns every second, and a sandbox reads each message at once
HUNG_IMPORTING_SECONDS = 60.0  # before its first fork, a zygote may sleep on a network disk
PAUSE_SECONDS = 1.0  # a look that is so late was not just kept waiting for a core
log = structlog.get_logger()


class Watchdog:
    def __init__(self, forker: int, give_up: Callable[[], None]) -> None:
        self._forker, self._give_up = Pulse(forker), give_up
        self._sandboxes: dict[Sandbox, Pulse] = {}
        self._hung_s = HUNG_IMPORTING_SECONDS

    def add(self, sandbox: Sandbox) -> None:
        self._sandboxes[sandbox], self._hung_s = Pulse(sandbox.pid), HUNG_SECONDS
        sandbox.exited.add_done_callback(lambda _: self._sandboxes.pop(sandbox))

    async def watch(self) -> None:
        while self._forker.still_s < self._hung_s:
            due = time.monotonic() + LOOK_SECONDS
            await asyncio.sleep(LOOK_SECONDS)
            late_s = time.monotonic() - due
            self._look_at(self._forker)
            for sandbox, pulse in self._sandboxes.items():
                if late_s > PAUSE_SECONDS:  # whatever suspended us may have suspended the job too
                    sandbox.paused_s += late_s
                if not sandbox.exited.done() and not sandbox.is_paused:
                    self._tend(sandbox, pulse)
        self._give_up()

    def _tend(self, sandbox: Sandbox, pulse: Pulse) -> None:
        if self._look_at(pulse):
            sandbox.paused_s += pulse.stopped_s
        if pulse.still_s >= HUNG_SECONDS and sandbox.is_held_up() and not sandbox.was_hung:
            log.warning("killing a sandbox that does not answer", pid=sandbox.pid)
            sandbox.kill_as_hung()

    def _look_at(self, pulse: Pulse) -> bool:
        """Whether it had to be woken."""
        pulse.look()
        if pulse.stopped_s < WAKE_SECONDS:
            return False
        log.warning("waking a process that was stopped", pid=pulse.pid)
        with suppress(ProcessLookupError):
            os.kill(pulse.pid, signal.SIGCONT)
        return True
