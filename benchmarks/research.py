"""A researcher's tasks: a landscape, a sweep over checkpoints, and each layer's trace."""

import copy
import math
import multiprocessing
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradserve
import gradserve_curvature
from benchmarks.load import own_cluster, two_of
from benchmarks.measuring import Figure, medians, seconds
from benchmarks.workloads import GPT, Batch, images, resnet20

LOSS = {"loss": "cross_entropy"}
POINTS = 11


def figures(device: str) -> Iterator[Figure]:
    torch.manual_seed(0)
    with gradserve.local(device=device) as client:
        yield from (landscape(client, samples, device) for samples in (32, 128))
        yield trace_by_layer(client, "resnet20", resnet20().eval(), images(8), at_least=5)
        text = torch.randint(1000, (2, 64)), torch.randint(1000, (2 * 64,))
        yield trace_by_layer(client, "gpt", GPT().eval(), text)
    if devices := two_of(device):
        yield from sweep(devices)


@torch.no_grad()
def landscape_by_hand(model: nn.Module, batch: Batch, directions: dict[str, Tensor]) -> Tensor:
    origin, losses = [weight.clone() for weight in model.parameters()], torch.zeros(POINTS, POINTS)
    steps = torch.linspace(-1, 1, POINTS).tolist()
    for row, a in enumerate(steps):
        for column, b in enumerate(steps):
            for weight, start, (first, second) in zip(model.parameters(), origin, directions.values(), strict=True):
                weight.copy_(start + a * first + b * second)
            losses[row, column] = F.cross_entropy(model(batch[0]), batch[1])
    for weight, start in zip(model.parameters(), origin, strict=True):
        weight.copy_(start)
    return losses


def landscape(client: gradserve.Client, samples: int, device: str) -> Figure:
    model, batch = resnet20().eval(), images(samples)
    job = partial(client.landscape, model, batch, points=POINTS, **LOSS)
    found = job()
    directions = {name: part.to(device) for name, part in found.directions.items()}
    loop = partial(landscape_by_hand, copy.deepcopy(model).to(device), [part.to(device) for part in batch], directions)
    torch.testing.assert_close(found.losses.float(), loop(), rtol=1e-3, atol=0)
    ours, local = medians(job, loop, rounds=3)
    name = f"A landscape of resnet20 on {samples} images, against a local loop"
    return Figure(name, ours / local, f"{ours:.2f} / {local:.2f} s", at_most=1)


def trace_by_layer(
    client: gradserve.Client, name: str, model: nn.Module, batch: Batch, at_least: float | None = None
) -> Figure:
    """All have the default products. If one job's error is the larger, its time grows by the ratio of the variances."""
    found: dict[str, Any] = {}
    client.trace(model, batch, max_products=4, **LOSS)
    ours = seconds(lambda: found.update(together=client.trace(model, batch, groups="layer", **LOSS)))
    groups = found["together"].groups

    def one_job_each() -> None:
        found["apart"] = [client.trace(model, batch, params=group["parameters"], **LOSS) for group in groups.values()]

    apart = seconds(one_job_each)
    for group, alone in zip(groups.values(), found["apart"], strict=True):
        slack = 6 * math.hypot(group["std_error"], alone.std_error) + 1e-3 * abs(alone.trace)
        assert abs(group["trace"] - alone.trace) <= slack, (group, alone)
    error = math.hypot(*(group["std_error"] for group in groups.values()))
    their_error = math.hypot(*(alone.std_error for alone in found["apart"]))
    detail = f"{apart:.1f} / {ours:.2f} s for {len(groups)} layers, with errors of {their_error:.2g} and {error:.2g}"
    speed = apart / (ours * ((error / their_error) ** 2 if error > their_error else 1.0))  # both may be exact
    return Figure(f"Each layer's trace of {name}: speed against a job for each", speed, detail, at_least=at_least)


def training_run() -> tuple[list[dict[str, Tensor]], Batch]:
    """Ten checkpoints, two steps of SGD apart."""
    model, batch, checkpoints = resnet20(), images(4), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, 21):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        checkpoints += [] if step % 2 else [copy.deepcopy(model.state_dict())]
    return checkpoints, batch


def plain_eigen(checkpoints: list[dict[str, Tensor]], device: str, batch: Batch) -> None:
    torch.set_num_threads(1)
    model = resnet20().eval().to(device)
    for weights in checkpoints:
        model.load_state_dict(weights)
        gradserve_curvature.eigen(gradserve_curvature.Hessian(model, batch, "cross_entropy"))


def sweep(devices: list[str]) -> Iterator[Figure]:
    (checkpoints, batch), model = training_run(), resnet20().eval()
    with own_cluster() as small, own_cluster() as large, multiprocessing.get_context("spawn").Pool(2) as plain:
        for cluster in (small, large):
            cluster.start_service()
        for cluster, device in ((small, devices[0]), (large, devices[0]), (large, devices[1])):
            cluster.start_worker(device=device, threads=1)
        with small.client() as one, large.client() as two:
            jobs = [
                partial(client.sweep, "eigen", model, batch, checkpoints=checkpoints, **LOSS) for client in (one, two)
            ]
            shares = [(checkpoints, devices[0])], [(checkpoints[::2], devices[0]), (checkpoints[1::2], devices[1])]
            in_plain = [partial(plain.starmap, partial(plain_eigen, batch=batch), share, 1) for share in shares]
            first, both, alone, together = medians(*jobs, *in_plain, rounds=1)
            detail = f"{first:.1f} / {both:.1f} s, against {alone / together:.2f} times"
            name = "A sweep on two workers: share of two processes' gain"
            yield Figure(name, first / both / (alone / together), detail, at_least=0.85)

            cold, warm, start = jobs[1](), 0, None
            for weights in checkpoints:
                model.load_state_dict(weights)
                start = two.eigen(model, batch, start=start, **LOSS)
                warm += start.products
            products = sum(result.products for result in cold)
            yield Figure("Products with warm starts, against none", warm / products, f"{warm} / {products}")
