"""A worker whose kernel has no Landlock, as the keys come to name one tenant or two."""

import asyncio
import re

import gradserve
from gradserve.admin.doctor.slots import check_slots
from gradserve_common.store.access.keys import Keys
from gradserve_common.store.database import Database
from tests.cluster import eventually
from tests.devices.fixtures import patched
from tests.supervisor.test_out_of_service import NO_LANDLOCK
from tests.worker.faults import BATCH, Sound, assert_serves

ANN, BOB = "a" * 32, "b" * 32
WHY = "two or more tenants.*Landlock.*GRADSERVE_TRUST_TENANTS"


def on_keys(cluster, action, argument):
    async def act():
        async with Database(cluster.settings["redis_url"]) as database:
            return await getattr(Keys(database, {}), action)(argument)

    return asyncio.run(act())


def assert_waits(client):
    job = client.submit("grad", Sound(), BATCH, loss="cross_entropy")
    assert re.search(WHY, eventually(lambda: client.job(job.id).record.warnings)[0])
    assert re.search(WHY, client.workers()[0].fault)
    assert (job.status, job.record.attempts) == ("queued", 0)
    return job


def test_it_takes_jobs_only_while_there_is_one_tenant_unless_all_are_trusted(cluster, tmp_path):
    variables = patched(tmp_path / "patch", NO_LANDLOCK)
    cluster.start_service(api_keys=f"ann:{ANN}")  # the worker is not given the seed
    cluster.start_worker(variables)
    with cluster.client(ANN) as ann:
        on_keys(cluster, "create", "ann")
        assert_serves(ann)
        bob, _ = on_keys(cluster, "create", "bob")
        job = assert_waits(ann)
        assert cluster.http.get("/readyz").status_code == 503
        eventually(lambda: re.search(WHY, cluster.log.read_text()))
        assert any(re.search(WHY, finding.message) for finding in check_slots(ann.workers()))

        on_keys(cluster, "revoke", bob)
        assert job.result(timeout=60).record.attempts == 1

        on_keys(cluster, "create", "bob")
        job = assert_waits(ann)
        cluster.start_worker(variables, trust_tenants=1)
        assert job.result(timeout=60).record.attempts == 1


def test_a_local_service_with_two_seeds_starts_and_says_why_its_jobs_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", patched(tmp_path / "patch", NO_LANDLOCK)["PYTHONPATH"])
    with gradserve.local(device="cpu", api_keys=f"ann:{ANN},bob:{BOB}") as client:
        assert_waits(client)
