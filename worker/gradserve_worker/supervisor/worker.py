"""A worker's life: its slots serve until a signal, then finish the jobs in hand."""

import asyncio
import os
import signal

import structlog

from gradserve_common.liveness import StopRequests, heeded_stop_signals
from gradserve_common.settings import Settings
from gradserve_common.store import check_configured, open_store
from gradserve_common.store.database import REPLY_SECONDS
from gradserve_worker.supervisor.attempt.crew import Crew
from gradserve_worker.supervisor.machine.devices import plan_devices
from gradserve_worker.supervisor.slot import Slot
from gradserve_worker.supervisor.storage.health import await_storage

LEAVE_SECONDS = 2 * REPLY_SECONDS
log = structlog.get_logger()


async def work(settings: Settings) -> None:
    check_configured(settings)
    devices = plan_devices(settings)
    async with open_store(settings) as store, asyncio.TaskGroup() as group:
        store.bucket.drafts.sweep()
        await await_storage(store)
        crews = {device.pool: Crew() for device in devices}
        slots = [Slot(device, crews[device.pool], settings, store) for device in devices]
        _stop_on_request({slot: group.create_task(slot.serve()) for slot in slots})


def _stop_on_request(serving: dict[Slot, asyncio.Task[None]]) -> None:
    loop, requests = asyncio.get_running_loop(), StopRequests()

    def hear(number: int) -> None:
        is_first = not requests
        requests.hear(number)
        if requests.is_urgent:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if is_first:
            log.info("finishing the jobs in hand; a second signal stops at once")
            for slot, task in serving.items():
                slot.note_stopping()
                task.cancel()
            count_down(LEAVE_SECONDS)

    def count_down(seconds: int) -> None:
        """The queue's library waits without end for a Redis that is frozen."""
        if seconds == 0:
            log.error("The worker has no job left, but could not sign off from Redis. It exits all the same.")
            os._exit(1)
        loop.call_later(1, count_down, LEAVE_SECONDS if any(slot.has_job for slot in serving) else seconds - 1)

    # SIGUSR1 is how `gradserve serve` asks. It never counts as a second signal, since we may have had the first too.
    for number in (*heeded_stop_signals(), signal.SIGUSR1):
        loop.add_signal_handler(number, hear, number)
