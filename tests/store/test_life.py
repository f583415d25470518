"""A job's life in any order of events, in a real Redis, against a model that shares no code with the store."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from gradserve_common.protocol.errors import JobFailure, Refusal
from gradserve_common.protocol.faults import parse_request
from gradserve_common.protocol.records import Progress
from gradserve_common.settings import Settings
from gradserve_common.store import open_store
from gradserve_common.store.blobs.index import Incoming
from gradserve_common.store.queue.views import Ending
from tests.service.line_job import SOURCE, digest, job

TENANTS = "ann", "bob"
STATUSES = "queued", "running", "succeeded", "failed", "canceled"
MAX_QUEUED = 3
# Every key in Redis, with what it holds.
EVERYTHING = """
local readers = {string = {'GET'}, hash = {'HGETALL'}, set = {'SMEMBERS'}, zset = {'ZRANGE', 0, -1}}
local all = {}
for _, key in ipairs(redis.call('KEYS', '*')) do
  local reader = readers[redis.call('TYPE', key).ok] or {'EXISTS'}
  all[#all + 1] = {key, redis.call(reader[1], key, unpack(reader, 2))}
end
return cjson.encode(all)
"""


@dataclass
class Expected:
    id: str
    tenant: str
    key: str
    tag: str
    status: str = "queued"
    attempts: int = 0
    done: int = 0
    code: str | None = None
    answer: int | None = None
    lapsed: bool = False
    final: object = None  # its record, as first seen after it ended

    @property
    def ended(self):
        return self.status not in ("queued", "running")

    def lose_attempt(self, code):
        self.lapsed = False
        if self.attempts < 3:
            self.status, self.done = "queued", 0
        else:
            self.status, self.code = "failed", code


class Life(RuleBasedStateMachine):
    def __init__(self, store, redis, run):
        super().__init__()
        redis.flushall()
        self.store, self.redis, self.run = store, redis, run
        self.jobs = {}  # oldest first
        self.deleted = []
        self.claims = []  # of workers that have not finished, whether or not their attempts still count

    def having(self, status, tenant=None):
        return [it for it in self.jobs.values() if it.status == status and tenant in (None, it.tenant)]

    def holder(self, claim):
        """The claim's job, if the claim may still change it."""
        it = self.jobs.get(claim.job_id)
        return it if it and (it.status, it.attempts) == ("running", claim.attempt) else None

    def take_back_lapsed(self):
        for it in self.having("running"):
            if it.lapsed:
                it.lose_attempt("worker_lost")

    def pick(self, data, among):
        return among[data.draw(st.integers(0, len(among) - 1))]

    def assert_refused(self, code, step):
        with pytest.raises(Refusal) as caught:
            self.run(step)
        assert caught.value.code == code

    async def send(self, tenant, key, tag):
        code = Incoming(self.store.bucket)
        await code.write(SOURCE)
        request = parse_request(json.dumps(job({"blob": digest(SOURCE)}, tags=[tag])))
        return await self.store.jobs.submit(tenant, request, [code], once=key)

    @rule(tenant=st.sampled_from(TENANTS), key=st.sampled_from(["", "one", "two"]), tag=st.sampled_from("xy"))
    def submit(self, tenant, key, tag):
        earlier = next((it for it in self.jobs.values() if key and (it.tenant, it.key) == (tenant, key)), None)
        if earlier and earlier.tag == tag:
            assert self.run(self.send(tenant, key, tag)).id == earlier.id
        elif earlier:
            self.assert_refused("invalid_request", self.send(tenant, key, tag))
        elif len(self.having("queued", tenant)) >= MAX_QUEUED:
            self.assert_refused("queue_full", self.send(tenant, key, tag))
        else:
            job_id = self.run(self.send(tenant, key, tag)).id
            assert job_id not in self.jobs
            self.jobs[job_id] = Expected(job_id, tenant, key, tag)

    @precondition(lambda self: any(it.key for it in self.jobs.values()))
    @rule(data=st.data())
    def repeat(self, data):
        it = self.pick(data, [it for it in self.jobs.values() if it.key])
        record = self.run(self.send(it.tenant, it.key, it.tag))
        assert (record.id, record.status) == (it.id, it.status)

    def forget_silence(self):
        """Redis extends all leases if it has heard nothing for some seconds, and the steps between may take as long."""
        self.redis.delete("gs:alive:heard")

    @rule()
    def claim(self):
        self.forget_silence()
        claim = self.run(self.store.attempts.claim("cpu", "slot"))
        self.take_back_lapsed()
        assert (claim is not None) == bool(self.having("queued"))
        if claim is not None:
            it = self.having("queued", claim.tenant)[0]
            it.status, it.attempts = "running", it.attempts + 1
            assert (claim.job_id, claim.attempt) == (it.id, it.attempts)
            self.claims.append(claim)

    @precondition(lambda self: self.claims)
    @rule(data=st.data(), done=st.integers(1, 9))
    def report(self, data, done):
        claim = self.pick(data, self.claims)
        it = self.holder(claim)
        assert self.run(self.store.attempts.report(claim, Progress(done=done))) == (it is not None)
        if it:
            it.done, it.lapsed = done, False

    @precondition(lambda self: self.claims)
    @rule(data=st.data(), code=st.sampled_from([None, "crashed", "internal"]), twice=st.booleans())
    def finish(self, data, code, twice):
        """`internal` asks for a retry. Twice is what a worker does when Redis's answer is lost."""
        claim = self.pick(data, self.claims)
        self.claims.remove(claim)
        it = self.holder(claim)
        error = code and JobFailure(code, "It failed.", "Retry.").info()
        ending = Ending(error=error, values={} if code else {"answer": claim.attempt})
        progress = Progress(done=it.done if it else 99)
        answers = [self.run(self.store.attempts.finish(claim, progress, ending)) for _ in range(1 + twice)]
        if it is None:
            assert "succeeded" not in answers
            assert "queued" not in answers
            return
        if code == "internal":
            it.lose_attempt(code)
        else:
            it.status, it.code, it.answer = ("failed", code, None) if code else ("succeeded", None, claim.attempt)
            assert answers[-1] == it.status  # or the worker would take its result away again
        assert answers[0] == it.status

    @precondition(lambda self: self.having("running"))
    @rule(data=st.data())
    def lapse(self, data):
        """The old claim stays, as a frozen worker's does."""
        it = self.pick(data, self.having("running"))
        assert self.redis.zadd("gs:leases", {it.id: 0}, xx=True, ch=True) == (not it.lapsed)
        it.lapsed = True

    @initialize(data=st.data(), losses=st.integers(0, 3))
    def begin_after_lost_workers(self, data, losses):
        """Chance alone seldom gets as far as a stale attempt, let alone a third."""
        self.submit("ann", "one", "x")
        self.claim()
        for _ in range(losses):
            self.lapse(data)
            self.claim()

    @rule(tickets_lost=st.booleans())
    def reconcile(self, tickets_lost):
        if tickets_lost:
            self.redis.delete("gs:tickets:cpu:stream")
            assert self.run(self.store.tickets.waiting("cpu")) == 0
        self.forget_silence()
        self.run(self.store.attempts.reconcile())
        self.take_back_lapsed()
        assert self.run(self.store.tickets.waiting("cpu")) >= len(self.having("queued"))

    @precondition(lambda self: self.jobs)
    @rule(data=st.data(), tenant=st.sampled_from(TENANTS))
    def cancel(self, data, tenant):
        it = self.pick(data, list(self.jobs.values()))
        if tenant != it.tenant:
            self.assert_refused("not_found", self.store.jobs.cancel(tenant, it.id))
            return
        if not it.ended:
            it.status = "canceled"
        assert self.run(self.store.jobs.cancel(tenant, it.id)).status == it.status

    @precondition(lambda self: self.jobs)
    @rule(data=st.data(), tenant=st.sampled_from(TENANTS))
    def delete(self, data, tenant):
        it = self.pick(data, list(self.jobs.values()))
        if tenant != it.tenant or not it.ended:
            code = "not_found" if tenant != it.tenant else "conflict"
            self.assert_refused(code, self.store.jobs.forget(tenant, it.id))
            return
        self.run(self.store.jobs.forget(tenant, it.id))
        self.assert_refused("not_found", self.store.jobs.read(tenant, it.id))
        self.deleted.append(self.jobs.pop(it.id).id)

    def listed(self, tenant, **filters):
        return self.run(self.store.jobs.page(tenant, filters, 1000, None)).items[::-1]

    @invariant()
    def records_are_as_expected(self):
        for tenant in TENANTS:
            own = [it for it in self.jobs.values() if it.tenant == tenant]
            for it, record in zip(own, self.listed(tenant), strict=True):
                assert (record.id, record.status, record.attempts) == (it.id, it.status, it.attempts)
                assert (record.error and record.error.code, record.values.get("answer")) == (it.code, it.answer)
                assert (record.progress.done, record.ended_at is not None) == (it.done, it.ended)
                if it.ended:
                    it.final = it.final or record
                    assert record == it.final

    @invariant()
    def just_the_running_jobs_have_leases(self):
        assert set(self.redis.zrange("gs:leases", 0, -1)) == {it.id for it in self.having("running")}

    @rule(tenant=st.sampled_from(TENANTS), status=st.sampled_from(STATUSES), tag=st.sampled_from([None, "x", "y"]))
    def list_some(self, tenant, status, tag):
        expected = [it.id for it in self.having(status, tenant) if tag in (None, it.tag)]
        assert [record.id for record in self.listed(tenant, status=status, tag=tag)] == expected

    @invariant()
    def deleted_jobs_leave_no_trace(self):
        if self.deleted:
            everything = self.redis.execute_command("EVAL", EVERYTHING, 0, NEVER_DECODE=True)
            assert [job_id for job_id in self.deleted if job_id.encode() in everything] == []


def test_a_job_lives_as_the_model_says(cluster):
    options = Settings(
        redis_url=cluster.settings["redis_url"],
        blob_url=str(cluster.blobs),
        max_queued_jobs=MAX_QUEUED,
        lease_seconds=3600,  # so that a lease lapses only when a rule says so
    )
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        store = runner.run(stack.enter_async_context(open_store(options)))
        try:
            run_state_machine_as_test(
                lambda: Life(store, cluster.redis, runner.run),
                settings=settings(max_examples=60, stateful_step_count=40),
            )
        finally:
            runner.run(stack.aclose())
