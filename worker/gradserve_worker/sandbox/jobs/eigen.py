"""The most extreme eigenvalues of a curvature matrix."""

from functools import partial

from gradserve_common.protocol.kinds.eigen import EigenRequest
from gradserve_common.protocol.plots import Panel
from gradserve_curvature import Curvature, eigen
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.vectors import read_preconditioner, read_vector
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.groups import Block, estimate_with_groups
from gradserve_worker.sandbox.passes.matrices import room, stopping


def run(job: Job[EigenRequest]) -> Outcome:
    request = job.request

    def compute(block: Block) -> Outcome:
        matrix, start = block.matrix, block.cut(read_vector(job, request.start, "start", block.whole.parameters))
        if not block.is_whole and start is not None and not any(part.any() for part in start.values()):
            start = None
        found = eigen(
            matrix,
            request.k if block.is_whole else min(request.k, matrix.size),
            which=request.which,
            preconditioner=block.cut(read_preconditioner(job, block.whole)),
            start=start,
            eigenvectors=request.eigenvectors,
            seed=request.seed,
            spill=job.spill,
            **room(job, matrix),
            **stopping(job),
        )
        short = {"eigenvalues": found.eigenvalues, "residuals": found.residuals}  # in the record too
        values = {name: tensor.tolist() for name, tensor in short.items()}
        vectors = {} if found.eigenvectors is None else {"eigenvectors": found.eigenvectors}
        return Outcome({**values, "products": found.products}, {**short, **vectors})

    return estimate_with_groups(job, compute, partial(_panels, request))


def _panels(request: EigenRequest, outcome: Outcome, _matrix: Curvature) -> list[Panel]:
    title = f"Eigenvalues of the {panels.matrix_name(request)}"
    groups = {name: values["eigenvalues"] for name, values in outcome.values.get("groups", {}).items()}
    ranks = [f"rank {rank}" for rank in range(1, min(request.k, 3) + 1)] if request.k > 1 else [""]
    series = panels.series_of(enumerate(outcome.values["eigenvalues"], 1), style="stems")
    return [
        *panels.by_group(groups, ranks, title=f"{title} by group", y_label="eigenvalue"),
        *panels.panel_of(series, title=title, x_label="rank, most extreme first", y_label="eigenvalue"),
    ]
