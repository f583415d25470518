"""The trace of a curvature matrix."""

from dataclasses import asdict

from gradserve_common.protocol.kinds.trace import TraceRequest
from gradserve_curvature import Curvature, trace
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.matrices import estimate, products_progress, room


def run(job: Job[TraceRequest]) -> Outcome:
    request = job.request

    def compute(matrix: Curvature) -> Outcome:
        found = trace(
            matrix,
            max_products=request.max_products,
            seed=request.seed,
            progress=products_progress(job),
            spill=job.spill,
            **room(job, matrix),
        )
        return Outcome(asdict(found), panels=panels.trace_by_layer(request.matrix, found.per_parameter))

    return estimate(job, compute)
