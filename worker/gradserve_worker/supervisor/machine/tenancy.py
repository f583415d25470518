"""Whether a slot that cannot confine jobs may take any. It may not where one could reach another tenant's files."""

from collections.abc import Sequence

from gradserve_common.settings import Settings
from gradserve_common.store.access.keys import Keys, KeyTable
from gradserve_common.store.database import Database


class Tenancy:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._keys, self._is_trusting = Keys(database, settings.tenants_by_key), settings.trust_tenants
        self._table: KeyTable | None = None
        self.missing: Sequence[str] = ()  # of confinement

    @property
    def matters(self) -> bool:
        return bool(self.missing) and not self._is_trusting

    async def fault(self) -> str | None:
        """Why no job may be taken now. Raises `DatabaseDown` if it cannot tell."""
        if not self.matters:
            return None
        self._table = table = await self._keys.read(self._table)
        # A service stores its seeds, so they count here even if this worker was not given them.
        keys = (*table.stored.values(), *table.usable.values())
        if len({key.tenant for key in keys if not key.revoked_at}) < 2:
            return None
        missing = " ".join(self.missing)
        return (
            f"The keys name two or more tenants, and this worker cannot keep their jobs apart. {missing} "
            "Give its machine what it lacks, or, if every tenant may read and change the others' data, start the "
            "worker with GRADSERVE_TRUST_TENANTS=1."
        )
