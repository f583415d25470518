"""Which slots are alive."""

from gradserve_common.protocol.records import WorkerInfo
from gradserve_common.store.database import Database
from gradserve_common.store.queue.tickets import Pool


class Workers:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._lifetime = min(lease_seconds, 10)
        self.announce_every = self._lifetime / 4

    async def announce(self, pool: Pool, slot: WorkerInfo) -> None:
        """A slot with a fault is listed, but draws no job to its pool."""
        place = "broken" if slot.fault else pool
        await self._database.run("worker_announce", place, slot.id, self._lifetime, slot.model_dump_json())

    async def expect(self, slot_id: str) -> None:
        """Until this slot is announced or withdrawn, no job is told that it has no worker."""
        await self._database.run("worker_expect", slot_id, self._lifetime)

    async def withdraw(self, pool: Pool, slot_id: str) -> None:
        await self._database.run("worker_announce", pool, slot_id, 0, "")

    async def live(self, tenant: str | None = None) -> list[WorkerInfo]:
        """To a tenant, only its own jobs make a slot busy."""
        slots = [
            WorkerInfo.model_validate_json(description).model_copy(update={"busy": bool(busy)})
            for description, busy in await self._database.run("worker_list", tenant or "")
        ]
        return sorted(slots, key=lambda slot: slot.id)
