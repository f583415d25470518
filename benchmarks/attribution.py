"""Attribution's speed against kronfluence and against a gradient pass; an index's speed; memory; exactness."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import gradserve
from benchmarks import by_kronfluence
from benchmarks.curvature import finished
from benchmarks.measuring import Figure, medians
from benchmarks.workloads import Batch, curvature_case, images
from gradserve_curvature import DataLoss, attribution, factors, index
from tests.curvature import attribution_oracle

SAMPLES, QUERIES, BATCH = 256, 32, 32
TARGETS = {"gpt": 1.6, "resnet20": 2.2}


def figures(device: str) -> Iterator[Figure]:
    torch.backends.cudnn.allow_tf32 = False  # for the peer, as it is for us
    yield exactness(device)
    for name in TARGETS:
        yield against_kronfluence(name, device)
        yield from_stored_factors(name, device)
    yield from_an_index(device)
    if device == "cpu":
        yield memory()


def samples(name: str, count: int, device: str) -> Batch:
    x, y = torch.randint(1000, (2, count, 64)) if name == "gpt" else images(count)
    return x.to(device), y.to(device)


def in_batches(data: Batch) -> list[Batch]:
    return [(x, y.flatten()) for x, y in zip(data[0].split(BATCH), data[1].split(BATCH), strict=True)]


def common_layers(model: nn.Module) -> tuple[list[str], list[str]]:
    """Those that kronfluence takes, and their parameters. It cannot take attention's."""
    layers = [name for name, module in model.named_modules() if type(module) in (nn.Linear, nn.Conv2d)]
    return layers, [f"{name}.*" for name in layers]


def against_kronfluence(name: str, device: str) -> Figure:
    model = curvature_case(name)[0].to(device)
    data, queries, (layers, params) = (
        samples(name, SAMPLES, device),
        samples(name, QUERIES, device),
        common_layers(model),
    )

    def by_us() -> None:
        attribution(DataLoss(model, in_batches(data), "cross_entropy", params=params), in_batches(queries))

    peers = [partial(by_kronfluence.scores, model, data, queries, size, layers=layers) for size in (16, 32)]
    ours, *theirs = medians(by_us, *peers, rounds=3)
    title, detail = f"Factors and scores of {name}: speed against kronfluence", f"{min(theirs):.1f} / {ours:.1f} s"
    return Figure(title, min(theirs) / ours, detail, at_least=TARGETS[name])


def from_stored_factors(name: str, device: str) -> Figure:
    """The queries' own cost is that of the same call over one sample."""
    model = curvature_case(name)[0].to(device)
    data, queries = (in_batches(samples(name, count, device)) for count in (4 * SAMPLES, QUERIES))
    of, one = (DataLoss(model, batches, "cross_entropy") for batches in (data, in_batches(samples(name, 1, device))))
    fitted = factors(of, max_samples=BATCH)

    def gradient_pass() -> None:
        for x, y in data:
            torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))

    scorings = [partial(attribution, loss, queries, factors=fitted) for loss in (of, one)]
    whole, own, plain = medians(*scorings, finished(gradient_pass, device), rounds=3)
    detail = f"({whole:.2f} - {own:.2f}) / {plain:.2f} s, with every parameter"
    return Figure(f"Scoring 32 queries on {name}, in gradient passes", (whole - own) / plain, detail, at_most=1.3)


def from_an_index(device: str) -> Figure:
    model, query = curvature_case("resnet20")[0].to(device), samples("resnet20", 1, device)
    of = DataLoss(model, in_batches(samples("resnet20", 10_000, device)), "cross_entropy")
    stored = index(of, factors=factors(of, max_samples=SAMPLES))
    asked, scored = medians(
        lambda: stored.attribution(DataLoss(model, query, "cross_entropy")),
        lambda: attribution(of, query, factors=stored.factors),
        rounds=1,
    )
    title, detail = "One query over 10,000 indexed samples: speed against scoring", f"{scored:.1f} / {asked:.3f} s"
    return Figure(title, scored / asked, detail, at_least=30)


def memory() -> Figure:
    """With many queries of a small model, so that all the scores would show: they are 400 MiB."""
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    *data, queries = [(torch.randn(1024, 16), torch.randint(4, (1024,))) for _ in range(101)]
    fields = {"queries": queries, "loss": "cross_entropy", "top_k": 10, "isolation": "fresh"}
    with gradserve.local() as client:
        few, many = (client.attribution(model, data[:count], **fields).stats.peak_memory_mib for count in (10, 100))
    return Figure("A top_k job's peak at 10 times the samples", many / few, f"{many:.0f} / {few:.0f} MiB", at_most=1.1)


def exactness(device: str) -> Figure:
    errors = {}
    for name in attribution_oracle.COVERED:
        model, x, y = (part.to(device) for part in attribution_oracle.covered(name))
        gradients = attribution_oracle.gradients(model, x, y).cpu()
        truth = gradients @ gradients.T
        scores = attribution(DataLoss(model, (x, y), "cross_entropy"), (x, y), method="dot").scores
        errors[name] = float((scores - truth).norm() / truth.norm())
    worst = max(errors, key=errors.__getitem__)
    detail = f"of {len(errors)} kinds of layer, on {worst}"
    return Figure("The worst float64 error of dot against autograd", errors[worst], detail, at_most=1e-9)
