"""The model's output, and its derivative along one vector or several."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from gradserve_common.protocol.kinds.jvp import JvpRequest
from gradserve_curvature import BatchOutput, DataOutput, jvp
from gradserve_layers import DEQ
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.vectors import read_input_vector, read_vector
from gradserve_worker.sandbox.passes.merging import in_shares
from gradserve_worker.sandbox.passes.outputs import over_outputs

TOLERANCE = 1e-3


@in_shares
def run(job: Job[JvpRequest]) -> Outcome:
    def compute(data_output: DataOutput, on_batch: Callable[[BatchOutput], None]) -> dict[str, Tensor] | None:
        vector = read_vector(job, job.request.vector, "vector", data_output.parameters)
        input_vector = read_input_vector(job)
        return jvp(data_output, on_batch, vector, input_vector, tol=max(map(_tolerance, data_output.model.modules())))

    return over_outputs(job, compute, "jvp", by_input=job.request.input_vector is not None)


def _tolerance(module: nn.Module) -> float:
    """How far the product may be from the backward pass. Through a DEQ they are two solves, each of which stops."""
    if not isinstance(module, DEQ):
        return TOLERANCE
    if module.on_unconverged == "warn":
        return math.inf
    return max(TOLERANCE, 100 * (module.tol if module.backward_tol is None else module.backward_tol))
