"""The gradient of the loss, by the parameters, the input or both."""

from functools import partial

from gradserve_common.protocol.kinds.grad import GradRequest
from gradserve_common.wire.gradient_flow import gradient_flow
from gradserve_curvature import gradient, per_sample_gradient
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.passes.merging import in_shares
from gradserve_worker.sandbox.passes.over_data import differentiate


@in_shares
def run(job: Job[GradRequest]) -> Outcome:
    compute = (
        per_sample_gradient
        if job.request.per_sample
        else partial(gradient, journal=job.journal if job.division.group is None else None)
    )
    outcome = differentiate(job, load_loss(job, job.request.wrt), "grad", compute)
    outcome.panels.extend(gradient_flow(outcome.tensors))
    return outcome
