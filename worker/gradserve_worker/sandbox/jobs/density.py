"""The density of a curvature matrix's eigenvalues."""

from gradserve_common.protocol.kinds.density import DensityRequest
from gradserve_curvature import Curvature, density
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.matrices import (
    SHARE_FOR_REORTHOGONALISING,
    estimate,
    products_progress,
    share_of_memory,
)


def run(job: Job[DensityRequest]) -> Outcome:
    request = job.request

    def compute(matrix: Curvature) -> Outcome:
        found = density(
            matrix,
            steps=request.steps,
            probes=request.probes,
            memory_budget=share_of_memory(job, SHARE_FOR_REORTHOGONALISING),
            seed=request.seed,
            progress=products_progress(job),
        )
        tensors = {"grid": found.grid, "density": found.density, "nodes": found.nodes, "weights": found.weights}
        size = sum(it.numel() * (2 if it.is_complex() else 1) for it in matrix.parameters.values())
        plot = panels.spectral_density(request.matrix, found.grid, found.density, size)
        return Outcome({"products": found.products}, tensors, plot)

    return estimate(job, compute)
