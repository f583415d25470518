"""Large jobs: two devices against one, what a killed worker costs, and estimators in little memory."""

import multiprocessing
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

import gradserve
import gradserve_curvature
from benchmarks.load import own_cluster, two_of
from benchmarks.measuring import Figure, medians
from benchmarks.workloads import Batch, images, resnet20
from tests.cluster import eventually

MIB = 2**20
LOSS = {"loss": "cross_entropy"}
ESTIMATES: dict[str, dict[str, Any]] = {"density": {"steps": 8, "probes": 2}, "eigen": {"eigenvectors": False}}
INTERVAL_SECONDS, COPIES = 2, 20


def figures(device: str) -> Iterator[Figure]:
    torch.manual_seed(0)
    if devices := two_of(device):
        yield from two_devices(device, devices)
    yield work_repeated(device)
    with gradserve.local(device=device) as client:
        yield from in_few_copies(client)
        yield from all_of_distilgpt2(client)


def plain_products(batches: list[Batch], device: str) -> None:
    torch.set_num_threads(1)
    matrix = gradserve_curvature.Hessian(resnet20().eval().to(device), batches, "cross_entropy")
    matrix @ torch.randn(4, matrix.size, device=device)


def two_devices(kind_of_device: str, devices: list[str]) -> Iterator[Figure]:
    """Two plain processes each take the same products over half of the batches, and exchange nothing."""
    model, batches = resnet20().eval(), [images(32) for _ in range(4)]
    with own_cluster() as cluster, cluster.client() as client, multiprocessing.get_context("spawn").Pool(2) as plain:
        cluster.start_service()
        cluster.start_worker(device=kind_of_device, cpu_slots=2 if kind_of_device == "cpu" else 0, threads=1)
        eventually(lambda: len(client.workers()) >= 2, within=90)
        divisions = [(batches, devices[0])], [(batches[:2], devices[0]), (batches[2:], devices[1])]
        in_plain = [partial(plain.starmap, plain_products, shares, 1) for shares in divisions]
        for kind, fields in ESTIMATES.items():
            jobs = [partial(client.run, kind, model, batches, devices=count, **LOSS, **fields) for count in (1, 2)]
            one, two, alone, together = medians(*jobs, *in_plain, rounds=2)
            detail = f"{one:.1f} / {two:.1f} s, against {alone / together:.2f} times"
            yield Figure(
                f"{kind} on two devices: share of two processes' gain",
                one / two / (alone / together),
                detail,
                at_least=0.85,
            )
        small = [images(4) for _ in range(4)]
        nodes = [
            client.density(model, small, dtype="float64", devices=count, **LOSS, **ESTIMATES["density"]).nodes
            for count in (1, 2)
        ]
        yield Figure(
            "Two devices against one, in float64",
            float((nodes[0] - nodes[1]).norm() / nodes[0].norm()),
            "",
            at_most=1e-8,
        )


def work_repeated(device: str) -> Figure:
    """From how far the first attempt had come, and where the second began."""
    model, batches = resnet20().eval(), [images(32)]
    with own_cluster(checkpoint_seconds=INTERVAL_SECONDS, lease_seconds=2) as cluster, cluster.client() as client:
        cluster.start_service()
        worker = cluster.start_worker(device=device)
        job = client.submit("density", model, batches, steps=64, probes=1, **LOSS)
        first, started = eventually(lambda: job.record.progress.done), time.monotonic()
        eventually(lambda: job.record.progress.done >= 0.8 * 64, within=300)
        cluster.kill(worker)
        reached = job.record.progress.done
        seconds_each = (time.monotonic() - started) / (reached - first)
        cluster.start_worker(device=device)
        resumed_at = eventually(lambda: (record := job.record).attempts == 2 and record.progress.done) - 1
        job.result()
    repeated = max(0, reached - resumed_at) * seconds_each
    detail = f"killed after {reached} products, resumed after {resumed_at}"
    return Figure("Work repeated after kill -9, in intervals", repeated / INTERVAL_SECONDS, detail, at_most=2)


def within(client: gradserve.Client, limit_mib: int, kind: str, *arguments: Any, **fields: Any) -> tuple[float, str]:
    """The job's peak under that limit, on whichever device it has. It fails if it does not fit."""
    result = client.run(kind, *arguments, limits={"memory_mib": limit_mib}, isolation="fresh", **fields)
    detail = [
        f"{result.products} products in {result.stats.run_s:.0f} s",
        result.values.get("method"),
        *result.warning_codes,
    ]
    return result.stats.peak_memory_mib or 0, ", ".join(filter(None, detail))


def in_few_copies(client: gradserve.Client) -> Iterator[Figure]:
    model = nn.Sequential(nn.Linear(784, 1600), nn.ReLU(), nn.Linear(1600, 1650), nn.ReLU(), nn.Linear(1650, 10))
    batch, copy_mib = (
        (torch.randn(64, 784), torch.randint(10, (64,))),
        sum(part.nbytes for part in model.parameters()) / MIB,
    )
    solving = {"matrix": "ggn", "damping": 0.1, "vector": [torch.randn_like(part) for part in model.parameters()]}
    for kind in ("eigen", "trace", "diagonal", "density", "solve"):
        peak_mib, detail = within(
            client, int(COPIES * copy_mib), kind, model, batch, **LOSS, **(solving if kind == "solve" else {})
        )
        yield Figure(
            f"{kind} on a {copy_mib:.0f} MiB MLP: peak in copies of the weights",
            peak_mib / copy_mib,
            detail,
            at_most=COPIES,
        )


def all_of_distilgpt2(client: gradserve.Client) -> Iterator[Figure]:
    model, tokens = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), torch.randint(50_257, (1, 32))
    for kind in ("trace", "eigen"):
        peak_mib, detail = within(client, 6 * 10**9 // MIB, kind, model, tokens, loss="causal_lm")
        yield Figure(f"{kind} of all of distilgpt2: peak GB", peak_mib * MIB / 1e9, detail, at_most=6)
