import asyncio
import socket

from gradserve.admin.health import worker_fault
from gradserve_common.protocol.records import WorkerInfo
from gradserve_common.settings import Settings
from gradserve_common.store.database import Database
from gradserve_common.store.queue.workers import Workers


def test_a_worker_is_judged_by_its_own_slots_alone(cluster):
    url, host = cluster.settings["redis_url"], socket.gethostname()

    async def fault_after(slot_id, fault=None):
        slot = WorkerInfo(
            id=slot_id, device="cpu", device_name="", threads=1, memory_mib=1, python="", packages={}, fault=fault
        )
        async with Database(url) as database:
            await Workers(database, 30).announce("cpu", slot)
        return worker_fault(Settings(redis_url=url))

    assert "has announced itself" in asyncio.run(fault_after(f"{host}-2-7-aaaa", "It is another host's."))
    assert asyncio.run(fault_after(f"{host}-7-bbbb")) is None
    assert "It fell off the bus." in asyncio.run(fault_after(f"{host}-7-cccc", "It fell off the bus."))
    for place, slot in (("cpu", f"{host}-7-bbbb"), ("broken", f"{host}-7-cccc")):
        assert cluster.redis.zadd(f"gs:alive:{place}", {slot: 1}, xx=True, ch=True)  # lapsed, as a frozen worker's do
    assert "has announced itself" in worker_fault(Settings(redis_url=url))
