"""Each parameter's part of a trace, exactly, where that takes fewer products than an estimate would.

The Hessian is the GGN plus the model's own curvature, R = ∇²⟨output, u⟩, with u the loss's gradient held fixed. If the
output is linear in each layer on its own, as in a network of ReLUs, then R is zero on the diagonal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gradserve_curvature._autograd.graphs import differentiate
from gradserve_curvature._estimators.preconditioning import inverse_root
from gradserve_curvature._estimators.trace import TraceResult
from gradserve_curvature._estimators.vectors import Draws
from gradserve_curvature._kronecker.ggn_diagonal import exact_passes, unless_refused
from gradserve_curvature._kronecker.resources import Resources
from gradserve_curvature._linear.product import LinearMap
from gradserve_curvature._loss.data_loss import DataLoss
from gradserve_curvature._matrices.base import Curvature
from gradserve_curvature._matrices.ggn import GGN, with_output_apart
from gradserve_curvature._matrices.hessian import Hessian, hessian_by
from gradserve_curvature._matrices.together import lead_and_tell
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.flat import columns_by_name
from gradserve_curvature._tensors.parameters import parameter_groups
from gradserve_curvature._tensors.trees import Tree, leaves


@dataclass(frozen=True)
class ExactTrace:
    result: TraceResult
    loss: float
    loss_weight: float | None


def exact_trace(matrix: Curvature, preconditioner: Tree, most: int, resources: Resources) -> ExactTrace | None:
    """Of an undamped matrix, within `most` products and backward passes. Every process of a job calls it."""
    of, division = matrix.of, resources.division
    if type(matrix) not in (Hessian, GGN) or of.optional:  # the diagonal leaves out the loss's own parameters
        return None
    layers = list(parameter_groups(of.model, of.parameters, "layer").values()) if type(matrix) is Hessian else []
    if len(layers) >= most or exact_passes(of, most - len(layers)) is None:
        return None
    scaling = None if preconditioner is None else inverse_root(matrix, preconditioner)

    def is_linear_in_each() -> bool:
        own = _ModelCurvature(of, memory_budget=resources.budget(of))
        return lead_and_tell(own, division.group, lambda: all(_is_zero_on(own, names) for names in layers))

    if layers and not division.journal.once("is linear in each layer", is_linear_in_each):
        return None
    found = unless_refused(of, most - len(layers), resources)
    if found is None or not found.is_exact:  # a later batch may have had more outputs
        return None
    diagonal = found.diagonal
    if scaling is not None:
        diagonal = {name: diagonal[name] * part.cpu() ** 2 for name, part in matrix.unflatten(scaling).items()}
    parts = {name: float(part.sum(dtype=torch.float64)) for name, part in diagonal.items()}
    errors, products = dict.fromkeys(parts, 0.0), found.passes + len(layers)
    result = TraceResult(math.fsum(parts.values()), 0.0, parts, errors, products, "exact")
    return ExactTrace(result, found.loss, found.loss_weight)


def _is_zero_on(matrix: Curvature, names: Sequence[str]) -> bool:
    """A block that is not zero gives zeros for a random vector with probability 0."""
    inside = torch.zeros(1, matrix.size, dtype=matrix.dtype, device=matrix.device)
    columns = columns_by_name(inside, matrix.parameters)
    for name in names:
        columns[name].fill_(1)
    return not (matrix.apply(inside * Draws(matrix, 0).normal(0)) * inside).any()


class _ModelCurvature(Curvature):
    title = Hessian.title

    def _adapted(self, of: DataLoss) -> DataLoss:
        return with_output_apart(of, "The model's curvature")

    def linearise(self, step: Step) -> LinearMap:
        outputs = [tensor for _, tensor in leaves(step.output) if tensor.requires_grad]
        pairs = zip(outputs, differentiate([step.loss], outputs, retain_graph=True), strict=True)
        linear = sum(((y * u).sum() for y, u in pairs if u is not None), step.loss.new_zeros(()))
        return hessian_by(step.variables, replace(step, loss=linear, moved=None), self.audit, retain_graph=True)
