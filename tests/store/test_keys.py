import json

import pytest

from gradserve_common.settings import Settings
from gradserve_common.store.access.keys import Keys
from gradserve_common.store.database import Database
from gradserve_service.keyring import Keyring

pytestmark = pytest.mark.anyio


@pytest.fixture
async def database(cluster):
    async with Database(cluster.settings["redis_url"]) as database:
        yield database


async def test_a_keyring_that_nothing_refreshes_still_misses_no_change(database):
    keys, keyring = Keys(database, {}), Keyring(database, Settings())
    assert await keyring.tenant_of("") == "default"
    secret, key = await keys.create("ann")
    assert [await keyring.tenant_of(it) for it in (secret, "")] == ["ann", None]
    await keys.revoke(key.id)
    assert await keyring.tenant_of(secret) is None
    assert await Keyring(database, Settings()).tenant_of("") is None  # as after a restart


async def test_a_loss_of_data_opens_no_service_that_was_closed(database, cluster, monkeypatch):
    monkeypatch.setattr("gradserve_service.keyring.TRUST_SECONDS", 0)
    keyring = Keyring(database, Settings())
    secret, _ = await Keys(database, {}).create("ann")
    assert await keyring.tenant_of(secret) == "ann"
    cluster.redis.flushall()
    assert await keyring.tenant_of(secret) is None
    assert await Keyring(database, Settings(host="0.0.0.0")).tenant_of("") is None


async def test_a_trusted_keyring_does_not_ask_redis(database, cluster, monkeypatch):
    monkeypatch.setattr("gradserve_service.keyring.TRUST_SECONDS", 3600)
    keyring = Keyring(database, Settings(api_keys="ann:a-key"))
    await keyring.refresh()
    cluster.kill(cluster.redis_process)
    assert [await keyring.tenant_of(key) for key in ("a-key", "b-key")] == ["ann", None]


async def test_a_service_without_the_seeds_does_not_end_them_elsewhere(database):
    seeded, bare = Keyring(database, Settings(api_keys="ann:a-key")), Keyring(database, Settings())
    for keyring in (seeded, bare, seeded, bare):
        await keyring.refresh()
    assert await seeded.tenant_of("a-key") == "ann"
    assert [key.tenant for key in await Keys(database, {}).all()] == ["ann"]


@pytest.mark.parametrize("change", [{"version": 2}, {"hash": "{id}" + "0" * 52}])
async def test_a_newer_record_or_a_matching_id_alone_admits_no_one(database, cluster, change):
    keys = Keys(database, {})
    secret, key = await keys.create("ann")
    record = json.dumps(key.model_dump(mode="json") | change).replace("{id}", key.id)
    cluster.redis.hset("gs:keys", key.id, record)
    await keys.store_seeds(replace=True)
    table = await keys.read()
    assert (table.closed, table.tenant_of(secret)) == (True, None)
