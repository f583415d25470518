"""The gradient of the loss, by the parameters, the input or both."""

from gradserve_common.protocol.requests import GradRequest
from gradserve_curvature import DataLoss, gradient
from gradserve_worker.sandbox.derivatives import batch_progress, outcome_of
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss


def run(job: Job[GradRequest]) -> Outcome:
    loss = DataLoss(**load_loss(job), wrt=job.request.wrt)
    return outcome_of(gradient(loss, batch_progress(job)), "grad")
