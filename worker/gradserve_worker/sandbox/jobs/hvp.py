"""The Hessian of the loss, times one vector or several."""

from gradserve_common.protocol.requests import HvpRequest
from gradserve_curvature import Derivative, Hessian
from gradserve_worker.sandbox.derivatives import Progress, differentiate
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.batches import Batches
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.loading.vectors import read_vector


def run(job: Job[HvpRequest]) -> Outcome:
    request, loss = job.request, load_loss(job)

    def compute(batches: Batches, progress: Progress) -> Derivative:
        hessian = Hessian(data=batches, wrt=request.wrt, damping=request.damping, **loss)
        vector = read_vector(job, request.vector, "vector", hessian.parameters)
        input_vector = read_vector(job, request.input_vector, "input_vector")
        return hessian.product(vector, input_vector, progress)

    return differentiate(job, loss, "hvp", compute)
