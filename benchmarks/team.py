"""A team's deployment: more workers, fair turns, and what one Redis carries."""

import statistics
import time
from collections.abc import Iterator

import torch

import gradserve
from benchmarks.load import own_cluster, side_by_side, two_of
from benchmarks.measuring import Figure, medians
from benchmarks.service import Tiny, tiny_grad
from benchmarks.workloads import images, resnet20
from tests.cluster import Cluster

KEYS = "ann:anns-key,bob:bobs-key"
ROUNDS = 15
IDLE_SECONDS = 20
REDIS_SHARE = 0.5  # of its one core, which leaves room for bursts and for rewriting its file


def figures(device: str) -> Iterator[Figure]:
    torch.manual_seed(0)
    if devices := two_of(device):
        yield from more_workers(*devices)
    yield fair_turns(1000, device)
    yield from redis_per_job(2000)


def more_workers(first: str, second: str) -> Iterator[Figure]:
    model, batches = resnet20().eval(), [images(32) for _ in range(16)]
    with own_cluster(api_keys=KEYS) as small, own_cluster(api_keys=KEYS) as large:
        for cluster in (small, large):
            cluster.start_service()
        for cluster, device in ((small, first), (large, first), (large, second)):
            cluster.start_worker(device=device, threads=1)
        with small.client("anns-key") as one, large.client("anns-key") as two:
            one.upload(batches)
            data = two.upload(batches)

            def four_jobs(client: gradserve.Client) -> None:
                jobs = [client.submit("grad", model, data[at::4], loss="cross_entropy") for at in range(4)]
                for job in jobs:
                    job.result()

            alone, together = medians(lambda: four_jobs(one), lambda: four_jobs(two), rounds=ROUNDS)
            name, detail = "Throughput of two one-thread workers, against one", f"{alone:.2f} / {together:.2f} s"
            yield Figure(name, alone / together, detail, at_least=1.7)
            whole, spread = medians(
                lambda: two.grad(model, data, loss="cross_entropy"),
                lambda: two.grad(model, data, loss="cross_entropy", spread=2),
                rounds=ROUNDS,
            )
            detail = f"{whole:.2f} / {spread:.2f} s"
            yield Figure("Speed of one long job with spread=2", whole / spread, detail, at_least=1.6)


def fair_turns(backlog: int, device: str) -> Figure:
    model = resnet20().eval()
    with own_cluster(api_keys=KEYS) as cluster, cluster.client("anns-key") as ann, cluster.client("bobs-key") as bob:
        cluster.start_service()
        data = ann.upload(images(64))
        side_by_side(lambda _: ann.submit("grad", model, data, loss="cross_entropy"), backlog + 100)
        cluster.start_worker(device=device)
        waits = []
        for turn in range(ROUNDS):
            time.sleep(0.3 + turn * 0.013)  # so that it arrives at another point of the running job each time
            waits.append(bob.submit("grad", Tiny(), torch.ones(1, 8), loss="sum").wait().stats["queued_s"])
        assert len(ann.jobs(status="queued", limit=backlog)) == backlog
        job = statistics.median(record.stats["run_s"] for record in ann.jobs(status="succeeded"))
    name = f"Longest wait behind another tenant's {backlog:,} jobs, in jobs"
    return Figure(name, max(waits) / job, f"{max(waits) * 1e3:.0f} / {job * 1e3:.0f} ms", 2)


def redis_usage(cluster: Cluster) -> torch.Tensor:
    """CPU seconds, commands (those inside scripts too), bytes on the wire, and bytes of memory."""
    info = cluster.redis.info()
    cpu = info["used_cpu_sys"] + info["used_cpu_user"]
    wire = info["total_net_input_bytes"] + info["total_net_output_bytes"]
    return torch.tensor([cpu, info["total_commands_processed"], wire, info["used_memory"]], dtype=torch.float64)


def idle_usage(cluster: Cluster) -> torch.Tensor:
    time.sleep(2)
    before = redis_usage(cluster)
    time.sleep(IDLE_SECONDS)
    return (redis_usage(cluster) - before) / IDLE_SECONDS


def redis_per_job(count: int) -> list[Figure]:
    """Several clients keep jobs waiting, so that each goes through the queue and none is handed straight to a slot."""
    with own_cluster(api_keys=KEYS) as cluster, cluster.client("anns-key") as client:
        cluster.start_service()
        without = idle_usage(cluster)
        for _ in range(2):
            cluster.start_worker()
        idle_cpu, idle_commands, *_ = ((idle_usage(cluster) - without) / 2).tolist()
        side_by_side(lambda _: tiny_grad(client, Tiny()), 100)
        before = redis_usage(cluster)
        side_by_side(lambda _: tiny_grad(client, Tiny()), count)
        cpu, commands, wire, memory = ((redis_usage(cluster) - before) / count).tolist()
    estimate = f"an estimate, at {REDIS_SHARE:.0%} of a core"
    return [
        Figure("Redis per job: CPU ms", cpu * 1e3, f"over {count:,} tiny jobs"),
        Figure("Redis per job: commands", commands, "with those inside scripts"),
        Figure("Redis per job: KiB on the wire", wire / 1024, f"and {memory / 1024:.1f} KiB kept"),
        Figure("Redis per idle slot: CPU ms a second", idle_cpu * 1e3, f"and {idle_commands:.1f} commands"),
        Figure("Jobs a second that one Redis carries", REDIS_SHARE / cpu, estimate),
        Figure("Or slots that each run a job in 10 s", REDIS_SHARE / (idle_cpu + cpu / 10), estimate),
    ]
