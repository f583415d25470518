"""Repeated products with the Hessian and the GGN, against PyHessian and curvlinops; memory; exactness."""

import copy
import statistics
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import curvlinops
import pyhessian
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradserve
from benchmarks.measuring import Figure, medians
from benchmarks.workloads import CURVATURE, Batch, curvature_case, images, resnet20
from gradserve_curvature import GGN, Curvature, Hessian

BUDGET_MIB = 1000


def figures(device: str) -> Iterator[Figure]:
    with prepared_for_peers():
        yield from hessian_products(device)
        yield from ggn_products(device)
        yield exactness(device)
    if device == "cpu":
        yield from memory()


@contextmanager
def prepared_for_peers() -> Iterator[None]:
    warnings.filterwarnings("ignore", "Using backward.. with create_graph")  # PyHessian's
    torch.backends.cudnn.allow_tf32 = False  # for the peers, as it is for us
    torch.backends.mha.set_fastpath_enabled(False)  # curvlinops' forward mode cannot go through it
    yield
    torch.backends.mha.set_fastpath_enabled(True)


def case(name: str, device: str) -> tuple[nn.Module, Batch]:
    model, (x, y) = curvature_case(name)
    return model.to(device), (x.to(device), y.to(device))


def finished(compute: Callable[[], object], device: str) -> Callable[[], object]:
    return lambda: (compute(), torch.cuda.synchronize()) if device == "cuda" else compute()


def pyhessian_of(model: nn.Module, batch: Batch) -> pyhessian.hessian:
    model = copy.deepcopy(model)
    model.eval = lambda: model  # it would leave train mode
    with sdpa_kernel(SDPBackend.MATH):
        return pyhessian.hessian(model, nn.CrossEntropyLoss(), data=batch, cuda=batch[0].is_cuda)


def curvlinops_matrix(model: nn.Module, batch: Batch, kind: type = curvlinops.HessianLinearOperator) -> Any:
    model = copy.deepcopy(model)
    if model.training:  # it cannot update running statistics
        torch.func.replace_all_batch_norm_modules_(model)
    return kind(model, nn.CrossEntropyLoss(), list(model.parameters()), [batch], check_deterministic=False)


def product_times(name: str, device: str, ours: type[Curvature], theirs: type) -> dict[str, float]:
    model, batch = case(name, device)
    vector = [torch.randn_like(parameter) for parameter in model.parameters()]
    kept, unkept = (ours(model, batch, "cross_entropy", memory_budget=budget) for budget in (None, 0))
    rebuilt, other = curvlinops_matrix(model, batch, theirs), copy.deepcopy(model)

    def by_curvlinops() -> object:
        with sdpa_kernel(SDPBackend.MATH):
            return rebuilt @ vector

    actions = {
        "ours": lambda: kept @ vector,
        "unkept": lambda: unkept @ vector,
        "curvlinops": by_curvlinops,
        "gradient": lambda: torch.autograd.grad(F.cross_entropy(other(batch[0]), batch[1]), list(other.parameters())),
    }
    if ours is Hessian:
        peer = pyhessian_of(model, batch)
        actions["pyhessian"] = lambda: pyhessian.utils.hessian_vector_product(peer.gradsH, peer.params, vector)
    times = medians(*(finished(action, device) for action in actions.values()), rounds=9)
    return dict(zip(actions, times, strict=True))


def in_brief(times: dict[str, float]) -> str:
    return f"{times['ours'] * 1e3:.1f} ms, {times['ours'] / times['gradient']:.2f} gradients"


def mean_ratio(cases: list[dict[str, float]], above: str, below: str) -> float:
    return statistics.geometric_mean(times[above] / times[below] for times in cases)


def hessian_products(device: str) -> Iterator[Figure]:
    cases = []
    for name in CURVATURE:
        cases.append(times := product_times(name, device, Hessian, curvlinops.HessianLinearOperator))
        detail = f"{in_brief(times)}, {times['curvlinops'] / times['ours']:.2f} against curvlinops"
        speed = times["pyhessian"] / times["ours"]
        yield Figure(f"A repeated product on {name}: speed against PyHessian", speed, detail, at_least=1)
    speed = mean_ratio(cases, "pyhessian", "ours")
    yield Figure("Their geometric mean: speed against PyHessian", speed, "", at_least=1.5)
    yield from means_against_curvlinops(cases)


def ggn_products(device: str) -> Iterator[Figure]:
    cases = []
    for name in CURVATURE:
        cases.append(times := product_times(name, device, GGN, curvlinops.GGNLinearOperator))
        speed = times["curvlinops"] / times["ours"]
        yield Figure(f"A repeated GGN product on {name}: against curvlinops", speed, in_brief(times))
    yield from means_against_curvlinops(cases)


def means_against_curvlinops(cases: list[dict[str, float]]) -> Iterator[Figure]:
    speed = mean_ratio(cases, "curvlinops", "ours")
    yield Figure("Their geometric mean: speed against curvlinops", speed, "which keeps no graph", at_least=3)
    yield Figure("The same with no graph kept", mean_ratio(cases, "curvlinops", "unkept"), "")
    yield Figure("Their geometric mean: cost in gradients", mean_ratio(cases, "ours", "gradient"), "")


def exactness(device: str) -> Figure:
    errors = {}
    for name in CURVATURE:
        model, (x, y) = case(name, device)
        model, x = model.double(), x.double() if x.is_floating_point() else x
        vector = [torch.randn_like(parameter) for parameter in model.parameters()]
        ours = Hessian(model, (x, y), "cross_entropy") @ vector
        with sdpa_kernel(SDPBackend.MATH):
            gradient = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()), create_graph=True)
        plain = torch.autograd.grad(gradient, list(model.parameters()), vector)
        ours, plain = (torch.cat([part.flatten() for part in parts]) for parts in (ours, plain))
        errors[name] = float((ours - plain).norm() / plain.norm())
    worst = max(errors, key=errors.__getitem__)
    return Figure("The worst float64 error of a product", errors[worst], worst, at_most=1e-10)


def memory() -> Iterator[Figure]:
    """A job's peak is the host's, so these are for the CPU."""
    torch.manual_seed(0)
    model, batches = resnet20().eval(), [images(32) for _ in range(30)]
    vector = {name: torch.randn_like(parameter) for name, parameter in model.named_parameters()}
    fields = {"loss": "cross_entropy", "isolation": "fresh"}
    with gradserve.local(device="cpu", threads=2) as client:
        few, many = (client.hvp(model, batches[:n], vector=vector, **fields).stats.peak_memory_mib for n in (3, 30))
        yield Figure("An hvp job's peak at 10 times the batches", many / few, f"{many:.0f} / {few:.0f} MiB", 1.1)
        result = client.density(model, batches[:12], steps=3, probes=1, limits={"memory_mib": BUDGET_MIB}, **fields)
        peak = result.stats.peak_memory_mib
        detail = f"{peak:.0f} / {BUDGET_MIB} MiB, {len(result.warnings)} warnings"
        yield Figure("An iterative job's peak over 12 batches, against its limit", peak / BUDGET_MIB, detail, 1)
