"""The density of a curvature matrix's eigenvalues."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from gradserve_common.protocol.kinds.density import DensityRequest
from gradserve_common.protocol.plots import MAX_SERIES, Panel
from gradserve_curvature import Curvature, density
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.vectors import read_preconditioner
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.groups import Block, estimate_with_groups
from gradserve_worker.sandbox.passes.matrices import SHARE_FOR_REORTHOGONALISING, products_progress, room


def run(job: Job[DensityRequest]) -> Outcome:
    request = job.request

    def compute(block: Block) -> Outcome:
        found = density(
            block.matrix,
            steps=request.steps,
            probes=request.probes,
            preconditioner=block.cut(read_preconditioner(job, block.whole)),
            seed=request.seed,
            progress=products_progress(job),
            **room(job, block.matrix, SHARE_FOR_REORTHOGONALISING),
        )
        tensors = {"grid": found.grid, "density": found.density, "nodes": found.nodes, "weights": found.weights}
        return Outcome({"products": found.products}, tensors)

    return estimate_with_groups(
        job, compute, partial(_panels, f"Spectral density of the {panels.matrix_name(request)}")
    )


def _panels(title: str, outcome: Outcome, matrix: Curvature) -> list[Panel]:
    size = sum(weight.numel() * (2 if weight.is_complex() else 1) for weight in matrix.parameters.values())
    whole, groups = _densities({"": outcome.tensors}, title, size), outcome.tensors.get("groups")
    if not groups:
        return whole
    ends = {name: [float(group["nodes"].max()), float(group["nodes"].min())] for name, group in groups.items()}
    widest = set(sorted(ends, key=lambda name: ends[name][1] - ends[name][0])[:MAX_SERIES])
    shown = {panels.group_label(name): group for name, group in groups.items() if name in widest}
    which = "by group" if len(shown) == len(groups) else f"in the {len(shown)} widest groups"
    by_ends = panels.by_group(ends, ["greatest", "least"], title="Ends of each group's spectrum", y_label="eigenvalue")
    return [*_densities(shown, f"{title} {which}", size), *by_ends, *whole]


def _densities(found: Mapping[str, Mapping[str, Any]], title: str, size: int) -> list[Panel]:
    series = [
        line
        for name, own in found.items()
        for line in panels.series_of(
            zip(own["grid"].tolist(), own["density"].tolist(), strict=True), style="area", label=name
        )
    ]
    # One eigenvalue of `size` stands at least 1/size as high as the peak. Far below that are only the kernel's tails.
    floor = min(float(own["density"].max()) for own in found.values()) / size / 100
    return panels.panel_of(series, title=title, x_label="eigenvalue", y_label="density", y_scale="log", y_min=floor)
