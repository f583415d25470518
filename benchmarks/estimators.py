"""Top eigenvalues, the trace and the density, against curvlinops and PyHessian. Each time includes the set-up."""

import math
import statistics
import time
from collections.abc import Iterator
from unittest import mock

import curvlinops
import torch
from scipy.sparse.linalg import eigsh
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradserve
from benchmarks.curvature import case, curvlinops_matrix, prepared_for_peers, pyhessian_of
from benchmarks.measuring import Figure, medians, seconds
from gradserve_curvature import Hessian, density, eigen, trace

TOL, TOP = 1e-4, 5
TRACE_PRODUCTS = 100  # our default
DENSITY_STEPS, DENSITY_PROBES = 64, 1


def figures(device: str) -> Iterator[Figure]:
    with prepared_for_peers():
        for name, eigen_target, density_target in (("resnet20", 3.2, 1.5), ("gpt", None, 1.1)):
            yield from top_eigenvalues(name, device, eigen_target)
            with gradserve.local(device=device, threads=2) as client:
                yield trace_at_equal_error(client, name, device)
            yield equal_density(name, device, density_target)


def top_eigenvalues(name: str, device: str, target: float | None) -> Iterator[Figure]:
    (model, batch), found = case(name, device), {}

    def by_us() -> None:
        found["ours"] = eigen(Hessian(model, batch, "cross_entropy"), k=TOP, tol=TOL)

    def by_curvlinops() -> None:
        with sdpa_kernel(SDPBackend.MATH):
            found["theirs"] = eigsh(curvlinops_matrix(model, batch).to_scipy(), k=TOP, which="LA", tol=TOL)[0]

    def by_pyhessian() -> None:
        pyhessian_of(model, batch).eigenvalues(top_n=TOP)

    ours, theirs = medians(by_us, by_curvlinops, rounds=2, warm_up=False)
    unkept = seconds(lambda: eigen(Hessian(model, batch, "cross_entropy", memory_budget=0), k=TOP, tol=TOL))
    power = seconds(by_pyhessian)
    gap = (found["ours"].eigenvalues.cpu() / torch.tensor(found["theirs"]).flip(0) - 1).abs().max()
    detail = f"{theirs:.1f} / {ours:.1f} s, {found['ours'].products} products, values within {gap:.0e}"
    yield Figure(f"{name}'s top {TOP} eigenvalues: speed against curvlinops", theirs / ours, detail, at_least=target)
    yield Figure("The same with no graph kept, as curvlinops keeps none", theirs / unkept, f"{unkept:.1f} s")
    detail = f"{power:.1f} s with its defaults, which seek the largest magnitudes"
    yield Figure("Speed against PyHessian", power / ours, detail)


def trace_at_equal_error(client: gradserve.Client, name: str, device: str) -> Figure:
    """The peers take 100 products. Ours is the first whole job, of ever more products, that is as sure as both."""
    (model, batch), samples = case(name, device), []
    with sdpa_kernel(SDPBackend.MATH):
        sketch = seconds(lambda: float(curvlinops.xtrace(curvlinops_matrix(model, batch), TRACE_PRODUCTS)))
    # curvlinops reports no error. This is the same XTrace, on the same matrix with its cross terms.
    sketch_error = trace(Hessian(model, batch, "cross_entropy", tuned=False), max_products=TRACE_PRODUCTS).std_error
    plain = seconds(lambda: samples.extend(pyhessian_of(model, batch).trace(TRACE_PRODUCTS, tol=-math.inf)))
    plain_error = statistics.stdev(samples) / math.sqrt(len(samples))

    for products in (TRACE_PRODUCTS // 4, TRACE_PRODUCTS // 2, TRACE_PRODUCTS, 2 * TRACE_PRODUCTS, 4 * TRACE_PRODUCTS):
        start = time.perf_counter()
        result = client.trace(model, batch, loss="cross_entropy", max_products=products)
        ours = time.perf_counter() - start
        if result.std_error <= min(sketch_error, plain_error):
            break
    else:
        raise AssertionError(f"The trace of {name} does not reach the peers' error.")
    assert abs(result.trace - statistics.mean(samples)) < 5 * math.hypot(plain_error, result.std_error)
    detail = (
        f"±{result.std_error:.2g} in {ours:.1f} s and {result.products} products, "
        f"curvlinops ±{sketch_error:.2g} in {sketch:.1f} s, PyHessian ±{plain_error:.2g} in {plain:.1f} s"
    )
    title = f"{name}'s trace at equal error: speed against the faster peer"
    return Figure(title, min(sketch, plain) / ours, detail, at_least=2)


def equal_density(name: str, device: str, target: float) -> Figure:
    model, batch = case(name, device)

    def by_pyhessian() -> None:
        with mock.patch.object(torch, "eig", removed_eig, create=True):
            pyhessian_of(model, batch).density(DENSITY_STEPS, DENSITY_PROBES)

    ours, theirs = medians(
        lambda: density(Hessian(model, batch, "cross_entropy"), steps=DENSITY_STEPS, probes=DENSITY_PROBES),
        by_pyhessian,
        rounds=2,
        warm_up=False,
    )
    detail = f"{theirs:.1f} / {ours:.1f} s"
    return Figure(f"{name}'s density: speed against PyHessian", theirs / ours, detail, at_least=target)


def removed_eig(matrix: Tensor, eigenvectors: bool) -> tuple[Tensor, Tensor]:
    """PyHessian calls `torch.eig`, which torch no longer has."""
    values, vectors = torch.linalg.eigh(matrix)
    return values[:, None], vectors
