"""The derivative of each sample's output, with respect to its input or the parameters."""

from functools import partial

from gradserve_common.protocol.kinds.jacobian import JacobianRequest
from gradserve_curvature import jacobian
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.passes.merging import in_shares
from gradserve_worker.sandbox.passes.outputs import over_outputs


@in_shares
def run(job: Job[JacobianRequest]) -> Outcome:
    wrt = job.request.wrt
    return over_outputs(job, partial(jacobian, wrt=wrt), "jacobian", by_input=wrt == "input")
