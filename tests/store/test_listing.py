"""Lists with sweeps and spreads as one entry, in a real Redis, against a plain pass over every job."""

import json
import random
from collections import Counter
from contextlib import suppress
from itertools import product

import pytest

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.faults import parse_request
from gradserve_common.protocol.records import Progress, SweepPart
from gradserve_common.protocol.registry import KINDS
from gradserve_common.settings import Settings
from gradserve_common.store import open_store
from gradserve_common.store.queue.listing import listing
from gradserve_common.store.queue.views import Ending

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(cluster):
    options = Settings(redis_url=cluster.settings["redis_url"], blob_url=str(cluster.blobs), lease_seconds=3600)
    async with open_store(options) as store:
        yield store


async def submit(store, sweep=None, tags=()):
    request = parse_request(json.dumps(KINDS["grad"].example_request | {"tags": list(tags)}))
    return await store.jobs.submit("ann", request, sweep=sweep and SweepPart(id=sweep, checkpoint="c", total=9))


async def every_job(store):
    return (await store.jobs.page("ann", {}, 1000, None)).items


def whole_of(record):
    return record.parent or (record.sweep and record.sweep.id)


async def assert_pages(store, filters, expected, parts_of=""):
    cursors = [""]
    for first in range(0, len(expected) or 1, 3):
        page = await listing(store.database, "ann", filters, 3, cursors[-1], parts_of=parts_of)
        assert [entry.record.id for entry in page.entries] == expected[first : first + 3]
        assert (page.before, page.total, page.is_exact) == (first, len(expected), True)
        assert page.previous_cursor == (cursors[-2] if first else None)
        cursors.append(page.next_cursor)
    assert cursors[-1] is None


@pytest.mark.parametrize("seed", range(3))
async def test_each_entry_is_listed_once_after_any_events(store, cluster, seed):
    draw = random.Random(seed)
    for step in draw.choices(["submit", "finish", "spread", "cancel", "forget"], [10, 4, 1, 2, 2], k=150):
        jobs = await every_job(store)
        if step == "submit":
            sweep = draw.choice([None, None, "a", "a", "a", "b", "c"])
            await submit(store, sweep, ["x"] if sweep == "a" or (not sweep and draw.random() < 0.5) else [])
        elif step in ("finish", "spread") and (claim := await store.attempts.claim("cpu", "slot")):
            if step == "spread" and not (await store.jobs.read("ann", claim.job_id)).parent:
                await store.attempts.spread(claim, "pass", 3)
            else:
                await store.attempts.finish(claim, Progress(), Ending())
        elif step == "cancel" and jobs:
            await store.jobs.cancel("ann", draw.choice(jobs).id)
        elif step == "forget" and jobs:
            with suppress(Refusal):
                await store.jobs.forget("ann", draw.choice(jobs).id)

    jobs = (await every_job(store))[::-1]
    for status, kind, tag in product([None, "queued", "running", "succeeded", "canceled"], [None, "grad"], [None, "x"]):
        entries = {}
        for job in jobs:
            if not job.parent and status in (None, job.status) and tag in (None, *job.tags):
                entries.setdefault(whole_of(job) or job.id, job.id)
        filters = {name: value for name, value in {"tag": tag, "kind": kind, "status": status}.items() if value}
        await assert_pages(store, filters, list(entries.values())[::-1])
    for whole in {whole_of(job) for job in jobs} - {None}:
        parts = [job for job in jobs if whole_of(job) == whole]
        await assert_pages(store, {}, [job.id for job in parts], whole)
        counts = (await listing(store.database, "ann", {}, 1, parts_of=whole)).parts
        assert Counter(counts) == Counter(job.status for job in parts)

    for job in jobs:
        await store.jobs.cancel("ann", job.id)
    for job in jobs:
        if not job.parent:  # a spread's shares go with it
            await store.jobs.forget("ann", job.id)
    assert cluster.redis.keys("gs:index:*") + cluster.redis.keys("gs:folded:*") == []


async def test_a_long_sweep_is_not_walked_and_several_filters_count_only_so_far(store, cluster):
    plain = await submit(store, tags=["x"])
    first, *_ = [await submit(store, "a", ["x"]) for _ in range(1100)]
    cluster.redis.config_resetstat()
    page = await listing(store.database, "ann", {}, 25)
    assert ([entry.record.id for entry in page.entries], page.total) == ([first.id, plain.id], 2)
    assert sum(figures["calls"] for figures in cluster.redis.info("commandstats").values()) < 150

    for _ in range(1100):
        await submit(store, tags=["x"])
    page = await listing(store.database, "ann", {"kind": "grad", "tag": "x"}, 25)
    assert (page.is_exact, 1000 <= page.total < 1102) == (False, True)
