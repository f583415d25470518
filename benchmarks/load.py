"""The service under load: many jobs, many who wait, a huge blob and a long queue."""

import hashlib
import io
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil
import torch

from benchmarks.measuring import Figure, medians
from benchmarks.service import Tiny, tiny_grad
from tests.cluster import Cluster, eventually
from tests.service.line_job import send

MIB = 2**20
# Keys that belong to no job. A blob's indexes hold it until it is swept.
BLOB_KEYS = re.compile(r"gs:(blob-[a-z]+|cache|cache-bytes)(:default)?")
QUEUE_KEYS = re.compile(
    r"gs:(keys|metrics.*|seconds:\w+|workers|alive:\w+"
    r"|tickets:\w+:(stream|workers|leases:redelivery-sweep|(task-workers|worker-tasks):.+))"
)


def figures(device: str) -> Iterator[Figure]:
    yield from many_jobs(device, 10_000)
    yield many_waiting(device, 500)
    yield huge_blob(2048)
    yield from long_queue(1000, 10_000)


@contextmanager
def own_cluster(**settings: object) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="gradserve-load-") as folder, ExitStack() as stack:
        yield stack.enter_context(Cluster(Path(folder), log_level="warning", **settings))
        with redirect_stdout(io.StringIO()):  # its log is of use only after a failure
            stack.close()


def two_of(device: str) -> list[str]:
    """For two workers. None where there is one GPU, whose two users would only take turns."""
    if device == "cpu":
        return ["cpu", "cpu"]
    return ["cuda:0", "cuda:1"] if torch.cuda.device_count() > 1 else []


def side_by_side(action: Callable[[int], object], count: int) -> None:
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(action, range(count)))


def many_jobs(device: str, count: int) -> list[Figure]:
    """The first tenth warms up. The figures are the highest readings after each later tenth."""
    with own_cluster() as cluster, cluster.client() as client:
        service = psutil.Process(cluster.start_service().pid)
        worker = psutil.Process(cluster.start_worker(device=device).pid)
        readings = []
        for _ in range(10):
            side_by_side(lambda _: tiny_grad(client, Tiny()), count // 10)
            time.sleep(0.2)  # for the last job's files to close
            parts = {"Service": [service], "Worker": [worker], "Sandboxes": worker.children(recursive=True)}
            readings.append(dict(held_by(parts)))
        found = []
        for (part, what), warm in readings[0].items():
            most = max(reading[part, what] for reading in readings[1:])
            name = f"{part}: growth of {what} over {count:,} jobs, %"
            found.append(Figure(name, 100 * (most / warm - 1), f"{warm:.4g} to {most:.4g}", 10))

        records = client.jobs(limit=2 * count)
        assert len(records) == count
        side_by_side(lambda number: client.job(records[number].id).delete(), count)
        return found + left_in_redis(cluster)


def held_by(parts: dict[str, list[psutil.Process]]) -> Iterator[tuple[tuple[str, str], float]]:
    for part, processes in parts.items():
        yield (part, "resident MiB"), sum(process.memory_info().rss for process in processes) / MIB
        yield (part, "descriptors"), sum(process.num_fds() for process in processes)


def left_in_redis(cluster: Cluster) -> list[Figure]:
    def strays() -> list[str]:
        return [
            key for key in cluster.redis.scan_iter() if not QUEUE_KEYS.fullmatch(key) and not BLOB_KEYS.fullmatch(key)
        ]

    with suppress(AssertionError):  # an idle slot keeps its last ticket for a moment
        eventually(lambda: not strays(), within=10)
    left, redis = strays(), cluster.redis
    # A key that may stay could still gain an entry for each job.
    sizes = {"hash": redis.hlen, "set": redis.scard, "zset": redis.zcard, "list": redis.llen, "stream": redis.xlen}
    entries = {
        key: sizes.get(redis.type(key), redis.exists)(key) for key in redis.scan_iter() if QUEUE_KEYS.fullmatch(key)
    }
    return [
        Figure("Redis keys that outlive their deleted jobs", len(left), " ".join(left[:5]), 0),
        Figure("Entries left in the queue's own keys", sum(entries.values()), f"in {len(entries)} keys", 50),
    ]


def many_waiting(device: str, count: int) -> Figure:
    """Each asks once, on a connection of its own. The worker starts only when the service holds them all."""
    with own_cluster() as cluster, ExitStack() as stack:
        service = psutil.Process(cluster.start_service().pid)
        waiting = {}
        for job_id in [queue_one(cluster) for _ in range(count)]:
            waiting[job_id] = stack.enter_context(closing(HTTPConnection("127.0.0.1", cluster.settings["port"], 130)))
            waiting[job_id].request("GET", f"/v1/jobs/{job_id}", headers={"Prefer": "wait=120"})
        ports = {connection.sock.getsockname()[1] for connection in waiting.values()}
        eventually(lambda: ports <= {held.raddr.port for held in service.net_connections("tcp") if held.raddr})
        cluster.start_worker(device=device)
        start, answered = time.perf_counter(), 0
        for job_id, connection in waiting.items():
            with suppress(OSError, HTTPException, KeyError):
                record = json.load(connection.getresponse())
                answered += (record["id"], record["status"], record["values"]["loss"]) == (job_id, "succeeded", 25)
        detail = f"the last {time.perf_counter() - start:.1f} s after the worker came"
        return Figure(f"Of {count} clients waiting at once, answered", answered, detail, at_least=count)


def huge_blob(mib: int) -> Figure:
    piece, digest = os.urandom(MIB), hashlib.sha256()
    for _ in range(mib):  # beforehand, so that the sender is as fast as it can be
        digest.update(piece)
    with own_cluster() as cluster:
        service = psutil.Process(cluster.start_service().pid)
        before, start = service.memory_info().rss / MIB, time.perf_counter()
        headers = {"Content-Length": str(mib * MIB)}
        reply = cluster.http.post("/v1/blobs", content=(piece for _ in range(mib)), headers=headers)
        speed = mib / (time.perf_counter() - start)
        assert reply.json() == {"blob": f"sha256:{digest.hexdigest()}", "size": mib * MIB}, reply.text
        # The kernel's own high-water mark, which misses no peak as sampling would.
        peak = int(Path(f"/proc/{service.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    detail = f"{before:.0f} to {peak:.0f} MiB, at {speed:.0f} MiB/s"
    return Figure(f"Service: MiB of growth while it takes a {mib / 1024:g} GiB blob", peak - before, detail, 50)


def queue_one(cluster: Cluster) -> str:
    return str(send(cluster.http, tags=["load"]).raise_for_status().json()["id"])


def long_queue(short: int, long: int) -> list[Figure]:
    def figure(what: str, few: float, many: float) -> Figure:
        name = f"{what}, {long:,} queued against {short:,}"
        return Figure(name, many / few, f"{many * 1e3:.2f} / {few * 1e3:.2f} ms", 2)

    def page(cluster: Cluster, query: str) -> None:
        assert len(cluster.http.get(f"/v1/jobs{query}").json()["items"]) == 50

    def submit_and_cancel(cluster: Cluster) -> list[Callable[[], object]]:
        """Canceling, which is timed apart, keeps the queue at its length."""
        added: list[str] = []
        return [
            lambda: added.append(queue_one(cluster)),
            lambda: cluster.http.post(f"/v1/jobs/{added.pop()}/cancel").raise_for_status(),
        ]

    with own_cluster(max_queued_jobs=2 * long) as few, own_cluster(max_queued_jobs=2 * long) as many:
        few.start_service()
        many.start_service()
        side_by_side(lambda number: queue_one(few if number < short else many), short + long)
        found = [
            figure(what, *medians(partial(page, few, query), partial(page, many, query), rounds=20, repeats=10))
            for what, query in [("Listing", ""), ("Listing by status and tag", "?status=queued&tag=load")]
        ]
        times = medians(*submit_and_cancel(few), *submit_and_cancel(many), rounds=30, repeats=10)
        return [figure("Submitting", *times[::2]), *found]
