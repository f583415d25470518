"""A curvature matrix, times one vector or several."""

from collections.abc import Mapping

import torch

from gradserve_common.protocol.kinds.hvp import HvpRequest
from gradserve_common.wire.torch_internals import pytree
from gradserve_common.wire.trees import Tree, flatten
from gradserve_curvature import DataLoss, Derivative
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.loading.vectors import read_input_vector, read_vector
from gradserve_worker.sandbox.passes.matrices import MATRICES
from gradserve_worker.sandbox.passes.merging import in_shares
from gradserve_worker.sandbox.passes.over_data import Progress, differentiate


def run(job: Job[HvpRequest]) -> Outcome:
    outcome = _product(job)
    if job.share is not None and job.request.damping:  # only now, since the shares' weights were not known before
        _add_damping(outcome.tensors.get("hvp", {}), job, "vector")
        _add_damping(flatten(outcome.tensors.get("input_hvp"))[0], job, "input_vector")
    return outcome


@in_shares
def _product(job: Job[HvpRequest]) -> Outcome:
    request = job.request

    def compute(loss: DataLoss, progress: Progress) -> Derivative:
        matrix = MATRICES[request.matrix](loss, damping=request.damping if job.share is None else 0.0, memory_budget=0)
        vector = read_vector(job, request.vector, "vector", matrix.parameters)
        input_vector = read_input_vector(job)
        if not (request.dtype or request.autocast) and request.wrt == "params" and _has_more_digits_than_half(vector):
            matrix = matrix.widened()
        return matrix.product(
            vector, input_vector, progress, journal=job.journal if job.division.group is None else None
        )

    return differentiate(job, load_loss(job, request.wrt), "hvp", compute)


def _add_damping(products: dict[str, torch.Tensor], job: Job[HvpRequest], field: str) -> None:
    """The shares have accepted the vector: by name, in order, or flat."""
    vector = read_vector(job, getattr(job.request, field), field, products)
    parts = flatten(vector)[0]
    if len(parts) == 1 and len(products) > 1 and not isinstance(vector, Mapping):
        (flat,) = parts.values()
        stack = len(flat) if flat.ndim == 2 else 1
        sizes = [product.numel() // stack for product in products.values()]
        parts = dict(zip(products, flat.reshape(stack, -1).split(sizes, 1), strict=True))
    elif not parts.keys() <= products.keys():
        parts = dict(zip(products, parts.values(), strict=False))
    for name, part in parts.items():
        products[name].add_(part.to(products[name]).reshape(products[name].shape), alpha=job.request.damping)


def _has_more_digits_than_half(vector: Tree) -> bool:
    """Such a vector would be rounded by a model in half precision, and its products would not be linear in it."""
    parts = (leaf for leaf in pytree.tree_leaves(vector) if isinstance(leaf, torch.Tensor))
    return all(part.dtype not in (torch.bfloat16, torch.float16) for part in parts)
