"""How much each sample matters to the loss of a query."""

from gradserve_common.protocol.kinds.influence import InfluenceRequest
from gradserve_curvature import Curvature, choose_damping, influence
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import batches_of
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.matrices import estimate, stopping


def run(job: Job[InfluenceRequest]) -> Outcome:
    request = job.request

    def compute(matrix: Curvature) -> Outcome:
        query = batches_of(matrix.of).read(request.query, "the query")
        if request.damping is None:
            matrix.damping = choose_damping(matrix)
        found = influence(matrix, [query], **stopping(job))
        values = {"damping": matrix.damping, "residual": found.residual, "products": found.products}
        return Outcome(values, {"scores": found.scores}, panels.solver_convergence([found.history], request.tol))

    return estimate(job, compute, request.damping or 0.0)
