"""The gradient of the loss, by the parameters, the input or both."""

from gradserve_common.protocol.kinds.grad import GradRequest
from gradserve_common.wire.gradient_flow import gradient_flow
from gradserve_curvature import DataLoss, Derivative, gradient, per_sample_gradient
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.batches import Batches
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.passes.over_data import Progress, differentiate


def run(job: Job[GradRequest]) -> Outcome:
    loss = load_loss(job)

    def compute(batches: Batches, progress: Progress) -> Derivative:
        return (per_sample_gradient if job.request.per_sample else gradient)(
            DataLoss(data=batches, wrt=job.request.wrt, **loss), progress
        )

    outcome = differentiate(job, loss, "grad", compute)
    outcome.panels.extend(gradient_flow(outcome.tensors))
    return outcome
