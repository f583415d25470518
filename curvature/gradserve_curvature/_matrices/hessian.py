"""The Hessian of the loss over a whole data set, known by its products (Pearlmutter, 1994)."""

from collections.abc import Sequence

from torch import Tensor

from gradserve_curvature._autograd.graphs import differentiate, pull_back
from gradserve_curvature._linear.product import LinearMap, zeros_if_reached
from gradserve_curvature._matrices.base import Curvature
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.step import Step


class Hessian(Curvature):
    """∇²loss + damping·I. The options are those of `Curvature`."""

    title = "The Hessian-vector product"

    def linearise(self, step: Step) -> LinearMap:
        return hessian_by(step.variables, step, self.audit, retain_graph=step.retain_graph)


def hessian_by(variables: Sequence[Tensor], step: Step, audit: FunctionAudit, *, retain_graph: bool) -> LinearMap:
    """Hv = ∇⟨∇loss, v⟩."""
    with audit.watching(step):
        gradients = differentiate([step.loss], variables, create_graph=True)
    reached = [it is not None for it in gradients]
    return lambda v: zeros_if_reached(pull_back(gradients, variables, v, retain_graph=retain_graph), reached, variables)
