"""The derivative of each sample's output by its input."""

from gradserve_common.protocol.kinds.jacobian import JacobianRequest
from gradserve_curvature import jacobian
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes.merging import in_shares
from gradserve_worker.sandbox.passes.outputs import over_outputs


@in_shares
def run(job: Job[JacobianRequest]) -> Outcome:
    return over_outputs(job, jacobian, "jacobian", by_input=True)
