"""Repeated Hessian-vector products and the top eigenvalues, against PyHessian and curvlinops; memory; exactness."""

import copy
import statistics
import warnings
from collections.abc import Callable, Iterator

import curvlinops
import pyhessian
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import eigsh
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradserve
from benchmarks.measuring import Figure, medians
from benchmarks.workloads import CURVATURE, Batch, curvature_case, images, resnet20
from gradserve_curvature import Hessian, eigen

BUDGET_MIB = 1000


def figures(device: str) -> Iterator[Figure]:
    warnings.filterwarnings("ignore", "Using backward.. with create_graph")  # PyHessian's
    torch.backends.cudnn.allow_tf32 = False  # for the peers, as it is for us
    yield from repeated_products(device)
    yield top_eigenvalues(device)
    yield exactness(device)
    if device == "cpu":
        yield from memory()


def case(name: str, device: str) -> tuple[nn.Module, Batch]:
    model, (x, y) = curvature_case(name)
    return model.to(device), (x.to(device), y.to(device))


def finished(compute: Callable[[], object], device: str) -> Callable[[], object]:
    return lambda: (compute(), torch.cuda.synchronize()) if device == "cuda" else compute()


def by_pyhessian(model: nn.Module, batch: Batch, vector: list[Tensor]) -> Callable[[], object]:
    model = copy.deepcopy(model)
    model.eval = lambda: model  # it would leave train mode
    with sdpa_kernel(SDPBackend.MATH):
        kept = pyhessian.hessian(model, nn.CrossEntropyLoss(), data=batch, cuda=batch[0].is_cuda)
    return lambda: pyhessian.utils.hessian_vector_product(kept.gradsH, kept.params, vector)


def curvlinops_hessian(model: nn.Module, batch: Batch) -> curvlinops.HessianLinearOperator:
    model = copy.deepcopy(model)
    if model.training:  # it cannot update running statistics
        torch.func.replace_all_batch_norm_modules_(model)
    parameters = list(model.parameters())
    return curvlinops.HessianLinearOperator(
        model, nn.CrossEntropyLoss(), parameters, [batch], check_deterministic=False
    )


def product_times(name: str, device: str) -> list[float]:
    """Ours, PyHessian's, curvlinops', and a plain gradient's."""
    model, batch = case(name, device)
    vector = [torch.randn_like(parameter) for parameter in model.parameters()]
    ours, theirs, other = Hessian(model, batch, "cross_entropy"), curvlinops_hessian(model, batch), copy.deepcopy(model)

    def by_curvlinops() -> object:
        with sdpa_kernel(SDPBackend.MATH):
            return theirs @ vector

    def gradient() -> object:
        return torch.autograd.grad(F.cross_entropy(other(batch[0]), batch[1]), list(other.parameters()))

    actions = lambda: ours @ vector, by_pyhessian(model, batch, vector), by_curvlinops, gradient
    return medians(*(finished(action, device) for action in actions), rounds=11)


def repeated_products(device: str) -> Iterator[Figure]:
    times = {}
    for name in CURVATURE:
        ours, kept, rebuilt, gradient = times[name] = product_times(name, device)
        detail = f"{ours * 1e3:.1f} ms, {ours / gradient:.2f} gradients, {rebuilt / ours:.2f} against curvlinops"
        yield Figure(f"A repeated product on {name}: speed against PyHessian", kept / ours, detail, at_least=0.9)
    kept, rebuilt, gradient = (statistics.geometric_mean(it[at] / it[0] for it in times.values()) for at in (1, 2, 3))
    yield Figure("Their geometric mean: speed against PyHessian", kept, "", at_least=1.4)
    yield Figure("Their geometric mean: speed against curvlinops", rebuilt, "", at_least=3)
    yield Figure(
        "Their geometric mean: cost in gradients",
        1 / gradient,
        "six matrix products a layer against three make about 2",
    )


def top_eigenvalues(device: str) -> Figure:
    (model, batch), found = case("resnet20", device), {}

    def by_us() -> None:
        found["ours"] = eigen(Hessian(model, batch, "cross_entropy"), k=5, tol=1e-4)

    def by_curvlinops() -> None:
        found["theirs"] = eigsh(curvlinops_hessian(model, batch).to_scipy(), k=5, which="LA", tol=1e-4)[0]

    ours, theirs = medians(by_us, by_curvlinops, rounds=3)
    gap = (found["ours"].eigenvalues.cpu() / torch.tensor(found["theirs"]).flip(0) - 1).abs().max()
    detail = f"{theirs:.1f} / {ours:.1f} s, {found['ours'].products} products, values within {gap:.0e}"
    return Figure("resnet20's top 5 eigenvalues: speed against curvlinops", theirs / ours, detail, at_least=3)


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
