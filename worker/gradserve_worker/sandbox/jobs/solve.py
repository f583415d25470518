"""The inverse of a damped curvature matrix, times one vector or several."""

from torch import Tensor

from gradserve_common.protocol.kinds.solve import SolveRequest
from gradserve_curvature import Curvature, solve
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.vectors import read_preconditioner, read_vector
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.matrices import estimate, room, stopping


def run(job: Job[SolveRequest]) -> Outcome:
    request = job.request

    def compute(matrix: Curvature) -> Outcome:
        vector = read_vector(job, request.vector, "vector", matrix.parameters)
        start, preconditioner = (
            read_vector(job, request.start, "start", matrix.parameters),
            read_preconditioner(job, matrix),
        )
        found = solve(matrix, vector, start=start, preconditioner=preconditioner, **stopping(job), **room(job, matrix))
        values = {"residual": found.residual, "products": found.products}
        plot = panels.solver_convergence(found.histories, request.tol)
        solution = matrix.unflatten(found.solution) if isinstance(vector, Tensor) else found.solution
        named = dict(zip(matrix.parameters, solution, strict=True)) if isinstance(solution, list) else solution
        return Outcome(values, {"solution": named}, plot)

    return estimate(job, compute, request.damping)
