"""The density of a curvature matrix's eigenvalues."""

from torch import Tensor

from gradserve_common.protocol.kinds.density import DensityRequest
from gradserve_common.protocol.plots import Panel
from gradserve_curvature import Curvature, density
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.matrices import (
    SHARE_FOR_REORTHOGONALISING,
    estimate,
    products_progress,
    room,
)


def run(job: Job[DensityRequest]) -> Outcome:
    request = job.request

    def compute(matrix: Curvature) -> Outcome:
        found = density(
            matrix,
            steps=request.steps,
            probes=request.probes,
            seed=request.seed,
            progress=products_progress(job),
            **room(job, matrix, SHARE_FOR_REORTHOGONALISING),
        )
        tensors = {"grid": found.grid, "density": found.density, "nodes": found.nodes, "weights": found.weights}
        size = sum(weight.numel() * (2 if weight.is_complex() else 1) for weight in matrix.parameters.values())
        plot = _panel(request.matrix, found.grid, found.density, size)
        return Outcome({"products": found.products}, tensors, plot)

    return estimate(job, compute)


def _panel(matrix: str, grid: Tensor, density: Tensor, size: int) -> list[Panel]:
    heights = density.tolist()
    series = panels.series_of(zip(grid.tolist(), heights, strict=True), style="area")
    # One eigenvalue of `size` stands at least 1/size as high as the peak. Far below that are only the kernel's tails.
    floor = max(heights) / size / 100
    title = f"Spectral density of the {panels.MATRIX_NAMES[matrix]}"
    return panels.panel_of(series, title=title, x_label="eigenvalue", y_label="density", y_scale="log", y_min=floor)
