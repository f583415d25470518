"""The diagonal of a curvature matrix."""

import torch

from gradserve_common.protocol.kinds.diagonal import DiagonalRequest
from gradserve_curvature import Curvature, diagonal
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.matrices import estimate, products_progress, room


def run(job: Job[DiagonalRequest]) -> Outcome:
    request = job.request

    def compute(matrix: Curvature) -> Outcome:
        found = diagonal(
            matrix,
            max_products=request.max_products,
            seed=request.seed,
            progress=products_progress(job),
            spill=job.spill,
            **room(job, matrix),
        )
        traces = {name: _sum_of_parts(part) for name, part in found.diagonal.items()}
        plot = panels.trace_by_layer(request.matrix, traces)
        return Outcome({"products": found.products, "method": found.method}, {"diagonal": found.diagonal}, plot)

    return estimate(job, compute)


def _sum_of_parts(entries: torch.Tensor) -> float:
    return (torch.view_as_real(entries) if entries.is_complex() else entries).double().sum().item()
