"""The most extreme eigenvalues of a curvature matrix."""

from gradserve_common.protocol.kinds.eigen import EigenRequest
from gradserve_common.protocol.plots import Panel
from gradserve_curvature import Curvature, eigen
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.vectors import read_vector
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.matrices import estimate, room, stopping


def run(job: Job[EigenRequest]) -> Outcome:
    request = job.request

    def compute(matrix: Curvature) -> Outcome:
        found = eigen(
            matrix,
            request.k,
            which=request.which,
            preconditioner=read_vector(job, request.preconditioner, "preconditioner", matrix.parameters),
            start=read_vector(job, request.start, "start", matrix.parameters),
            eigenvectors=request.eigenvectors,
            seed=request.seed,
            spill=job.spill,
            **room(job, matrix),
            **stopping(job),
        )
        short = {"eigenvalues": found.eigenvalues, "residuals": found.residuals}  # in the record too
        values = {name: tensor.tolist() for name, tensor in short.items()}
        vectors = {} if found.eigenvectors is None else {"eigenvectors": found.eigenvectors}
        plot = _panel(request, values["eigenvalues"])
        return Outcome({**values, "products": found.products}, {**short, **vectors}, plot)

    return estimate(job, compute)


def _panel(request: EigenRequest, eigenvalues: list[float]) -> list[Panel]:
    matrix = panels.MATRIX_NAMES[request.matrix]
    title = f"Eigenvalues of the {matrix if request.preconditioner is None else f'preconditioned {matrix}'}"
    series = panels.series_of(enumerate(eigenvalues, 1), style="stems")
    return panels.panel_of(series, title=title, x_label="rank, most extreme first", y_label="eigenvalue")
