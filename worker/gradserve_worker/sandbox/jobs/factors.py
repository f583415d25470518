"""EKFAC's factors, for later jobs."""

from gradserve_common.protocol.kinds.factors import FactorsRequest
from gradserve_curvature import DataLoss, Resources, factors
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.attribution import over_samples, with_columns


def run(job: Job[FactorsRequest]) -> Outcome:
    def compute(loss: DataLoss, resources: Resources) -> Outcome:
        fitted = factors(loss, max_samples=job.request.max_samples, resources=resources)
        values = {"samples": fitted.samples, "loss": fitted.loss, "mean_eigenvalue": fitted.mean_eigenvalue}
        state = with_columns(fitted.state_dict(), loss)
        return Outcome(values, {"factors": state}, panels.trace_by_layer("GGN", fitted.traces))

    return over_samples(job, load_loss(job), compute)
