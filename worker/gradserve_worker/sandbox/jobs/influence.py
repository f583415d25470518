"""How much each sample matters to the loss of a query."""

from gradserve_common.protocol.kinds.influence import InfluenceRequest
from gradserve_curvature import Curvature, choose_damping, influence
from gradserve_curvature.hosting import Group, lead
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import batches_of
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.matrices import stopping, with_matrix


def run(job: Job[InfluenceRequest]) -> Outcome:
    request = job.request

    def compute(matrix: Curvature, _reports: object) -> Outcome:
        query = batches_of(matrix.of).read(request.query, "the query")
        if request.damping is None:
            matrix.damping = job.journal.once("damping", lambda: _chosen_damping(matrix, job.division.group))
        found = influence(matrix, [query], division=job.division, **stopping(job))
        values = {"damping": matrix.damping, "residual": found.residual, "products": found.products}
        return Outcome(values, {"scores": found.scores}, panels.solver_convergence([found.history], request.tol))

    return with_matrix(job, compute, request.damping or 0.0)


def _chosen_damping(matrix: Curvature, group: Group | None) -> float:
    """Only the leader's matrix has any."""
    return lead(matrix, group, lambda: choose_damping(matrix)) or 0.0
