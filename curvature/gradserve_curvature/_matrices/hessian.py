"""The Hessian of the loss over a whole data set, known by its products (Pearlmutter, 1994)."""

from collections.abc import Sequence

from torch import Tensor

from gradserve_curvature._autograd.graphs import differentiate, pull_back
from gradserve_curvature._linear.product import LinearMap, zeros_if_reached
from gradserve_curvature._matrices.base import Curvature
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.step import Step


class Hessian(Curvature):
    """∇²loss + damping·I.

    Args:
        model: The model, or a ready `DataLoss` in place of `model`, `data` and `loss`.
        data: One batch, or an iterable of batches. A batch is a tensor, a mapping or `(input, target)`.
        loss: A name such as "cross_entropy", one of torch's losses, or your own `loss(output, target)`.
        damping: What is added to the diagonal.
        memory_budget: How many bytes of graphs to keep between products, which then skip the forward pass and the first
            backward pass. By default a share of the device's free memory. Give 0 for a single product.
        tuned: Use faster second-order rules for the layers that have them. They change only the rounding.
        **options: Any of `DataLoss`, such as `params`, `wrt` and `pieces`. `loss_params` is False unless given here. A
            `dtype` also holds the estimators to that precision, where by default they take one that can meet their
            `tol`.

    Examples:
        >>> model, batch = nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2))
        >>> Hessian(model, batch, "mse", params="bias") @ {"bias": torch.ones(2)}
        {'bias': tensor([1., 1.])}
    """

    title = "The Hessian-vector product"

    def linearise(self, step: Step) -> LinearMap:
        hessian = hessian_by(step.variables, step, self.audit, retain_graph=step.retain_graph)
        may_be_asked_for_diagonal = step.retain_graph or self.crossings.are_left_out
        return self.crossings.switching(hessian, step.loss) if may_be_asked_for_diagonal else hessian


def hessian_by(variables: Sequence[Tensor], step: Step, audit: FunctionAudit, *, retain_graph: bool) -> LinearMap:
    """Hv = ∇⟨∇loss, v⟩."""
    with audit.watching(step):
        gradients = differentiate([step.loss], variables, create_graph=True)
    reached = [gradient is not None for gradient in gradients]
    return lambda v: zeros_if_reached(pull_back(gradients, variables, v, retain_graph=retain_graph), reached, variables)
