"""The model's output."""

from gradserve_common.protocol.kinds.forward import ForwardRequest
from gradserve_curvature import forward
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes.merging import in_shares
from gradserve_worker.sandbox.passes.outputs import over_outputs


@in_shares
def run(job: Job[ForwardRequest]) -> Outcome:
    return over_outputs(job, forward)
