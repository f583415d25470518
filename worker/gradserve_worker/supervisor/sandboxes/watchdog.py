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
        now = time.monotonic()
        while self._forker.still_s < self._hung_s:
            await asyncio.sleep(LOOK_SECONDS)
            now = self._note_any_pause(due=now + LOOK_SECONDS)
            self._look_at(self._forker)
            for sandbox, pulse in self._sandboxes.items():
                if not sandbox.exited.done() and not sandbox.is_paused:
                    self._tend(sandbox, pulse)
            now = self._note_any_pause(due=now)
        self._give_up()

    def _note_any_pause(self, due: float) -> float:
        """Whatever suspended us may have suspended the jobs too. Returns the time."""
        now = time.monotonic()
        if now - due > PAUSE_SECONDS:
            for sandbox in self._sandboxes:
                sandbox.paused_s += now - due
        return now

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
