"""A curvature matrix, times one vector or several."""

import torch

from gradserve_common.protocol.kinds.hvp import HvpRequest
from gradserve_common.wire.torch_internals import pytree
from gradserve_common.wire.trees import Tree
from gradserve_curvature import DataLoss, Derivative
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.loading.vectors import read_vector
from gradserve_worker.sandbox.passes.matrices import MATRICES
from gradserve_worker.sandbox.passes.over_data import Progress, differentiate


def run(job: Job[HvpRequest]) -> Outcome:
    request = job.request

    def compute(loss: DataLoss, progress: Progress) -> Derivative:
        matrix = MATRICES[request.matrix](loss, damping=request.damping, memory_budget=0)
        vector = read_vector(job, request.vector, "vector", matrix.parameters)
        input_vector = read_vector(job, request.input_vector, "input_vector")
        if not (request.dtype or request.autocast) and request.wrt == "params" and _has_more_digits_than_half(vector):
            matrix = matrix.widened()
        return matrix.product(vector, input_vector, progress)

    return differentiate(job, load_loss(job, request.wrt), "hvp", compute)


def _has_more_digits_than_half(vector: Tree) -> bool:
    """Such a vector would be rounded by a model in half precision, and its products would not be linear in it."""
    parts = (leaf for leaf in pytree.tree_leaves(vector) if isinstance(leaf, torch.Tensor))
    return all(part.dtype not in (torch.bfloat16, torch.float16) for part in parts)
