"""Why a tenant's jobs are queued. Of other tenants it tells only what a wait tells anyway: that slots are taken."""

from collections.abc import Iterable
from typing import NamedTuple

from gradserve_common.store.database import Database


class Slots(NamedTuple):
    total: int
    free: int
    own: int  # those that run the tenant's jobs


class Place(NamedTuple):
    pool: str
    ahead: int  # of the tenant's own jobs


class Waits(NamedTuple):
    slots: dict[str, Slots]  # of each pool in which the tenant has a queued job
    places: dict[str, Place]  # of each job asked about that is queued


async def waits(database: Database, tenant: str, job_ids: Iterable[str]) -> Waits:
    pools, places = await database.run("waits", tenant, *job_ids)
    return Waits(
        {pool: Slots(*counts) for pool, *counts in pools}, {job_id: Place(*place) for job_id, *place in places}
    )
