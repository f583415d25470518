"""Several tenants on one real slot. Jobs are queued behind one that holds the slot, so only their order counts."""

import json
from contextlib import ExitStack, contextmanager

import pytest

from tests.cluster import Cluster, eventually
from tests.service.line_job import job

TENANTS = "ann", "bob", "cat", "Ann"
SOURCE = """import os, pathlib, tempfile, time, torch


class Line(torch.nn.Linear):
    def __init__(self, hold=0, peek="", note=False):
        super().__init__(1, 1)
        time.sleep(hold)
        scratch = pathlib.Path(tempfile.gettempdir())
        print(os.getpid(), scratch, os.path.exists(scratch / "note"))
        if note:
            (scratch / "note").write_text("mine")
        if peek:
            pathlib.Path(peek).read_text()
"""
LAPSE_FIRST_LEASE = """
if redis.call('HGET', 'gs:job:' .. ARGV[1], 'attempts') == '1' then
  redis.call('ZADD', 'gs:leases', 'XX', 0, ARGV[1])
end
"""


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    keys = ",".join(f"{tenant}:{tenant}-key" for tenant in TENANTS)
    with Cluster(tmp_path_factory.mktemp("team"), api_keys=keys, cpu_slots=1) as cluster:
        cluster.start_service()
        cluster.start_worker()
        yield cluster


@pytest.fixture(autouse=True)
def no_time_used(team):
    """Turns go by the seconds that each tenant has used, which a slow job of an earlier test would upset."""
    team.redis.delete("gs:seconds:cpu")


class Sent:
    def __init__(self, team, tenant, **kwargs):
        self._http, self._headers, self.tenant = team.http, {"Authorization": f"Bearer {tenant}-key"}, tenant
        request = job()
        request["model"]["kwargs"] = kwargs
        files = {"job": (None, json.dumps(request)), "code": ("line.py", SOURCE)}
        self.id = self._http.post("/v1/jobs", files=files, headers=self._headers).json()["id"]

    def record(self, wait=0):
        return self._http.get(f"/v1/jobs/{self.id}", headers=self._headers | {"Prefer": f"wait={wait}"}).json()

    def cancel(self):
        self._http.post(f"/v1/jobs/{self.id}/cancel", headers=self._headers)

    def printed(self):
        assert self.record(50)["status"] == "succeeded", self.record()
        return self._http.get(f"/v1/jobs/{self.id}/logs", headers=self._headers).text.split()[-3:]


@contextmanager
def slot_held(team, tenant):
    holder = Sent(team, tenant, hold=100)
    try:
        eventually(lambda: holder.record()["status"] == "running")
        yield holder
    finally:
        holder.cancel()


def in_order_of_start(jobs):
    records = {sent: sent.record(50) for sent in jobs}
    assert {record["status"] for record in records.values()} == {"succeeded"}
    return sorted(jobs, key=lambda sent: records[sent]["started_at"])


def test_a_backlog_delays_others_by_one_turn_whatever_is_canceled(team):
    with slot_held(team, "ann"):
        ann = [Sent(team, "ann") for _ in range(12)]
        bob, cat = [Sent(team, "bob") for _ in range(3)], [Sent(team, "cat")]
        for canceled in (ann.pop(0), ann.pop(3), bob.pop(0)):
            canceled.cancel()
    assert set(in_order_of_start(ann + bob + cat)[:2]) == {bob[0], cat[0]}
    assert (in_order_of_start(ann), in_order_of_start(bob)) == (ann, bob)


def test_a_retry_heads_its_own_line_and_costs_its_tenant_a_turn(team):
    with slot_held(team, "ann") as holder:
        behind, bob = Sent(team, "ann"), Sent(team, "bob")

        def is_retried():
            team.redis.eval(LAPSE_FIRST_LEASE, 0, holder.id)  # again and again, since its worker renews it
            return holder.record()["attempts"] == 2

        eventually(is_retried)
        assert (bob.record()["status"], behind.record()["status"]) == ("succeeded", "queued")
    assert behind.record(50)["status"] == "succeeded"


def test_the_same_code_shares_no_process_and_no_scratch(team):
    processes, folders, _ = zip(*(Sent(team, tenant).printed() for tenant in ("ann", "ann", "Ann")), strict=True)
    assert len(set(processes)) == len(set(folders)) == 3
    Sent(team, "Ann", note=True).printed()
    assert Sent(team, "ann").printed()[2] == "False"


def test_a_job_cannot_read_another_tenants_blob(team):
    Sent(team, "ann").printed()
    blob = next((team.blobs / "v1/ann/blobs").iterdir())
    error = Sent(team, "bob", peek=str(blob)).record(50)["error"]
    assert error["code"] == "sandbox_violation", error


def test_with_two_slots_both_work_and_another_tenant_is_next(team):
    second = team.start_worker()
    with ExitStack() as held:
        held.callback(team.kill, second)
        held.enter_context(slot_held(team, "ann"))
        with slot_held(team, "ann"):  # no slot is kept back for a tenant who may come
            backlog, bob = [Sent(team, "ann") for _ in range(5)], Sent(team, "bob")
        assert in_order_of_start([*backlog, bob]) == [bob, *backlog]
