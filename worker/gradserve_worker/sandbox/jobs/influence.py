"""How much each sample matters to the loss of a query."""

from gradserve_common.protocol.kinds.influence import InfluenceRequest
from gradserve_curvature import Curvature, influence
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import batches_of
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.matrices import estimate, stopping


def run(job: Job[InfluenceRequest]) -> Outcome:
    request = job.request

    def compute(matrix: Curvature) -> Outcome:
        query = batches_of(matrix.of).read(request.query, "the query")
        found = influence(matrix, [query], **stopping(job))
        values = {"residual": found.residual, "products": found.products}
        return Outcome(values, {"scores": found.scores}, panels.solver_convergence([found.history], request.tol))

    return estimate(job, compute, request.damping)
