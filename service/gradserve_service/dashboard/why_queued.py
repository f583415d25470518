"""Why jobs wait, in words."""

from collections.abc import Iterable
from dataclasses import dataclass

from gradserve_common.protocol.records import JobRecord, WorkerInfo
from gradserve_common.store.database import Database
from gradserve_common.store.queue.waits import Slots, Waits, waits
from gradserve_service.dashboard.wording import counted


@dataclass(frozen=True)
class WhyQueued:
    waits: Waits

    @classmethod
    async def read(cls, database: Database, tenant: str, records: Iterable[JobRecord]) -> "WhyQueued":
        return cls(await waits(database, tenant, [record.id for record in records if record.status == "queued"]))

    def of_job(self, record: JobRecord) -> str:
        """Empty unless it is queued."""
        if (place := self.waits.places.get(record.id)) is None:
            return ""
        if "no_worker" in record.warning_codes:
            return record.warnings[record.warning_codes.index("no_worker")]
        cause = _cause(place.pool, self.waits.slots[place.pool])
        return f"{cause} It is behind {counted(place.ahead, 'other job')} of yours." if place.ahead else cause

    @property
    def full_pools(self) -> dict[str, str]:
        """Those in which the tenant waits with no slot free, each with the cause."""
        return {pool: _cause(pool, slots) for pool, slots in self.waits.slots.items() if slots.total and not slots.free}

    def is_taken(self, slot: WorkerInfo) -> bool:
        """Others' work shows only while it keeps this tenant waiting."""
        return slot.device.partition(":")[0] in self.full_pools


def _cause(pool: str, slots: Slots) -> str:
    if not slots.total:
        return "A worker is about to take it."
    if slots.free:
        return f"A {pool} slot is free, and is about to take the next job."
    subject = f"The only {pool} slot is" if slots.total == 1 else f"All {slots.total} {pool} slots are"
    if slots.own == slots.total:
        return f"{subject} busy with your own work."
    if slots.own:
        return f"{subject} busy: {slots.own} with your work, and {slots.total - slots.own} with other tenants'."
    return f"{subject} busy with another tenant's work."
