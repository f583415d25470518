"""Each sample's score against itself."""

from gradserve_common.protocol.kinds.self_influence import SelfInfluenceRequest
from gradserve_curvature import DataLoss, Resources, self_influence
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.passes.attribution import over_samples, stored_factors
from gradserve_worker.sandbox.passes.score_panels import self_influence_panels


def run(job: Job[SelfInfluenceRequest]) -> Outcome:
    factors = stored_factors(job)

    def compute(loss: DataLoss, resources: Resources) -> Outcome:
        found = self_influence(loss, factors=factors, damping=job.request.damping, resources=resources)
        values = {"damping": found.damping, "approximation": found.approximation}
        return Outcome(values, {"scores": found.scores}, self_influence_panels(found.scores))

    return over_samples(job, load_loss(job), compute)
