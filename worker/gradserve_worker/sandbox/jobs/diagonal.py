"""The diagonal of a curvature matrix."""

import torch

from gradserve_common.protocol.kinds.diagonal import DiagonalRequest
from gradserve_curvature import Curvature, diagonal
from gradserve_curvature.hosting import ggn_diagonal_if_better, lead
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.attribution import resources_for
from gradserve_worker.sandbox.passes.matrices import on_every_rank, products_progress, room


def run(job: Job[DiagonalRequest]) -> Outcome:
    request = job.request

    def estimated(matrix: Curvature) -> Outcome:
        found = diagonal(
            matrix,
            max_products=request.max_products,
            seed=request.seed,
            progress=products_progress(job),
            spill=job.spill,
            **room(job, matrix),
        )
        return _outcome(request, found.diagonal, found.products, found.method)

    def compute(matrix: Curvature) -> Outcome | None:
        resources = resources_for(job, matrix.of, matrix.on_batch)
        found = ggn_diagonal_if_better(matrix.of, request.max_products, resources) if request.matrix == "ggn" else None
        if found is None:
            return lead(matrix, job.division.group, lambda: estimated(matrix))
        matrix.loss, matrix.loss_weight = found.loss, found.loss_weight
        return _outcome(request, found.diagonal, found.passes, "exact" if found.is_exact else "probes")

    return on_every_rank(job, compute)


def _outcome(request: DiagonalRequest, entries: dict[str, torch.Tensor], products: int, method: str) -> Outcome:
    traces = {name: _sum_of_parts(part) for name, part in entries.items()}
    plot = panels.trace_by_layer(panels.MATRIX_NAMES[request.matrix], traces)
    return Outcome({"products": products, "method": method}, {"diagonal": entries}, plot)


def _sum_of_parts(entries: torch.Tensor) -> float:
    return (torch.view_as_real(entries) if entries.is_complex() else entries).double().sum().item()
