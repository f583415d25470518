"""Each sample's whitened, projected gradient, for later queries."""

from gradserve_common.protocol.kinds.index import IndexRequest
from gradserve_curvature import DataLoss, Resources, index
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.passes import panels
from gradserve_worker.sandbox.passes.attribution import over_samples, stored_factors, with_columns


def run(job: Job[IndexRequest]) -> Outcome:
    request, factors = job.request, stored_factors(job)

    def compute(loss: DataLoss, resources: Resources) -> Outcome:
        made = index(loss, factors=factors, dimensions=request.dimensions, damping=request.damping, resources=resources)
        values = {"samples": len(made.rows), "damping": made.damping}
        state = with_columns(made.state_dict(), loss)
        return Outcome(values, {"index": state}, panels.trace_by_layer("GGN", made.factors.traces))

    return over_samples(job, load_loss(job), compute)
